# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: deepspeed_stage_2
  devices: '2'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: qwen3_5-zero2
  enable_autolog_hparams: true
  model_registry: null
model:
  policy: qwen3_5
  reference: null
  tokenizer: null
  chat_template: null
  loss:
    class_path: lit_align.losses.DPO
    init_args:
      beta: 0.1
      label_smoothing: 0.0
      sft_weight: 0.0
  learning_rate: 0.01
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 0.0001
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
  lr_scheduler: constant
  lora: null
  quantize: null
  cache_reference: false
  gradient_checkpointing: false
  model_kwargs: null
data:
  train: pairs.jsonl
  val: null
  test: null
  val_fraction: 0.0
  batch_size: 2
  balance: oversample
  max_length: 1024
  columns: null
  label_threshold: null
  skip_bad_rows: false
  group_by_prompt: false
  chat_format: auto
  num_workers: 0
  spec: null
report:
  prompts: 0
  max_new_tokens: 64
  judge: null
  judge_label: null
  max_rows: null
