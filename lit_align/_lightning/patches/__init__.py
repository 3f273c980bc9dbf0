"""All that reaches into Lightning's and DeepSpeed's private members. `tests/test_patched_names.py` lists them."""
