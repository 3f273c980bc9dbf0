# KTO on DeepSpeed ZeRO-3, with the optimizer in the host's memory.
# For your own job, change `policy` and `train`.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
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
