# KTO on DeepSpeed ZeRO-3, with the optimizer in the host's memory.
# For your own job, change `policy` and `train`, and choose the learning rate by docs/losses.md.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
  learning_rate: 1.0e-5
  gradient_checkpointing: true
data:
  train: demo
trainer:
  strategy:
    class_path: lit_align.strategies.DeepSpeed
    init_args:
      stage: 3
      offload_optimizer: true
  val_check_interval: 0.5
