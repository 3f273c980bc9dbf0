# KTO, for thumbs-up/down rows or pairs. It runs on the CPU, or on every GPU through DDP.
# For your own job, change `policy` and `train`.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
data:
  train: demo
trainer:
  val_check_interval: 0.5
