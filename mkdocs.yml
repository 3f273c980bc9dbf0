site_name: lit_align
site_description: Preference alignment for language models, as a PyTorch Lightning module
theme:
  name: readthedocs
  highlightjs: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Tasks:
      - Train a model: training.md
      - Use a product's log: logs.md
      - Train on conversations: conversations.md
      - Train on images: images.md
      - Use several devices: distributed.md
      - Try several settings: sweeps.md
      - Train on the model's own replies: rounds.md
      - Export and serve: export.md
      - Run every week, unattended: unattended.md
      - Use it from Python: embedding.md
      - Repeat a published run: recipes.md
      - Come from TRL: from-trl.md
  - Explanation:
      - The verdict: report.md
      - Losses: losses.md
      - Batches: batches.md
      - Chat templates: templates.md
      - Results: results.md
      - Performance: performance.md
      - Architecture: architecture.md
  - Reference:
      - Settings and commands: settings.md
      - Python names: python.md
      - Data formats: data.md
      - Files: files.md
      - Models: models.md
