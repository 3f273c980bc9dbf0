# KTO on DeepSpeed ZeRO-1: optimizer state is split over the devices.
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
  strategy: deepspeed_stage_1
  val_check_interval: 0.5
