# DPO on a model that takes images. It needs the `images` extra: see docs/images.md.
# For your own job, change `policy` and `train`.
model:
  policy: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs:
    do_image_splitting: false   # one tile for each image, which is enough for small ones
  loss:
    class_path: lit_align.losses.DPO
    init_args:
      beta: 0.1
      sft_weight: 0.2           # both replies are short, and DPO alone would make both less likely
  warmup: 4
data:
  train: demo-images
