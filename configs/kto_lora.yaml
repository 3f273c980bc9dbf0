# KTO with LoRA. The reference is the same model with the adapter off.
# For your own job, change `policy` and `train`, and choose the learning rate by docs/losses.md.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
  learning_rate: 1.0e-4
  lora:
    r: 16
    lora_alpha: 32
data:
  train: demo
trainer:
  val_check_interval: 0.5
