# KTO with LoRA on a 4-bit base. It needs the `quantize` extra.
# For your own job, change `policy` and `train`.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
  quantize: 4bit
  lora:
    r: 16
    lora_alpha: 32
data:
  train: demo
trainer:
  val_check_interval: 0.5
