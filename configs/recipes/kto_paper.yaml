# The KTO paper (arXiv 2402.01306): Zephyr's SFT model on UltraFeedback, each pair split into two labelled replies.
# From the authors' ContextualAI/HALOs: config/config.yaml, config/loss/kto.yaml, config/model/ and launch.py.
# docs/recipes.md says where ours differs.
model:
  policy: HuggingFaceH4/mistral-7b-sft-beta
  loss:
    class_path: lit_align.losses.KTO
    init_args:
      beta: 0.1
      desirable_weight: 1.0
      undesirable_weight: 1.0
  anchor: 0
  learning_rate: 5.0e-6
  lr_scheduler: cosine
  warmup: 150
  weight_decay: 0.01
  gradient_checkpointing: true
data:
  train: HuggingFaceH4/ultrafeedback_binarized:train_prefs
  val_fraction: 0.01
  max_length: 1024
  global_batch_size: 32
  max_tokens: 16384
trainer:
  strategy: fsdp2
  max_epochs: 1
  gradient_clip_val: 5.0
