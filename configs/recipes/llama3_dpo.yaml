# Llama 3: DPO with an SFT term on the chosen reply.
# beta, sft_weight and learning_rate are from "The Llama 3 Herd of Models" (arXiv 2407.21783), section 4.1.4.
# Meta released neither its SFT model nor its pairs: Tulu 3's stand in, and all other settings are ours.
# docs/recipes.md says where ours differs.
model:
  policy: allenai/Llama-3.1-Tulu-3-8B-SFT
  loss:
    class_path: lit_align.losses.DPO
    init_args:
      beta: 0.1
      sft_weight: 0.2
  anchor: 0
  learning_rate: 1.0e-5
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
  strategy: fsdp2
  max_epochs: 1
  gradient_clip_val: 1.0
