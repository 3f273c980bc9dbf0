# SmolLM3 3B: APO-zero, on rows with and without reasoning. Each row's chat_template_kwargs say which it is.
# From huggingface/alignment-handbook, recipes/smollm3/dpo/apo.yaml.
# docs/recipes.md says where ours differs.
model:
  policy: HuggingFaceTB/SmolLM3-3B-checkpoints
  model_kwargs:
    revision: it-SFT  # with another policy from the Hub, set model.model_kwargs.revision too
  loss:
    class_path: lit_align.losses.APOZero
    init_args:
      beta: 0.05
  anchor: 0
  learning_rate: 1.0e-6
  lr_scheduler: cosine
  warmup: 0.1
  lr_floor: 0.1
  gradient_checkpointing: true
data:
  train:
    no_think: HuggingFaceTB/smoltalk2:Preference:llama_3.1_tulu_3_8b_preference_mixture_no_think[:50%]
    think: HuggingFaceTB/smoltalk2:Preference:tulu_3_8b_pref_mix_Qwen3_32B_Qwen3_0.6B_think[:25%]
  val_fraction: 0.005
  max_length: 24576
  global_batch_size: 32
  max_tokens: 32768
trainer:
  strategy: deepspeed_stage_3
  max_epochs: 1
  gradient_clip_val: 0.2
