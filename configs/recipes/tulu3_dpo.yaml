# Tulu 3 8B: DPO on log-ratios per token.
# From allenai/open-instruct, configs/train_configs/tulu3/tulu3_dpo_8b.yaml and docs/tulu3.md.
# docs/recipes.md says where ours differs.
model:
  policy: allenai/Llama-3.1-Tulu-3-8B-SFT
  loss:
    class_path: lit_align.losses.DPO
    init_args:
      beta: 5.0
      per_token: true
  anchor: 0
  learning_rate: 5.0e-7
  lr_scheduler: linear
  warmup: 0.1
  gradient_checkpointing: true
data:
  train: allenai/llama-3.1-tulu-3-8b-preference-mixture
  val_fraction: 0.005
  max_length: 2048
  global_batch_size: 128
  max_tokens: 16384
trainer:
  strategy: deepspeed_stage_3
  max_epochs: 1
  gradient_clip_val: 1.0
