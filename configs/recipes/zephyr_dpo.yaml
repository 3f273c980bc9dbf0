# Zephyr 7B beta, step 2 of 2: DPO.
# From huggingface/alignment-handbook, recipes/zephyr-7b-beta/dpo/config_full.yaml, on its 8 GPUs.
# docs/recipes.md says where ours differs.
model:
  policy: alignment-handbook/zephyr-7b-sft-full
  loss:
    class_path: lit_align.losses.DPO
    init_args:
      beta: 0.01
  anchor: 0
  learning_rate: 5.0e-7
  lr_scheduler: cosine
  warmup: 0.1
  gradient_checkpointing: true
data:
  train: HuggingFaceH4/ultrafeedback_binarized:train_prefs
  val_fraction: 0.03
  max_length: 1024
  global_batch_size: 128
  max_tokens: 16384
trainer:
  strategy: deepspeed_stage_3
  max_epochs: 1
  gradient_clip_val: 1.0
