#!/usr/bin/env bash
# Sets up, then aligns SmolLM2-135M on the demo data with KTO under ZeRO-2. Arguments go to `fit`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# Under a third of an epoch is enough for this data: after that the loss is near 0.
short=(--trainer.max_steps 12 --model.warmup 4 --data.val_fraction 0.1)
# To save time on a CPU, each model writes 44 replies and not 200, and the forecast learns from 200 rows.
short+=(--report.prompts 44 --report.max_rows 200)
# The liked replies have a style that this model has never written, so it must imitate them, with no anchor to hold it back.
new_style=(--model.anchor 0 --model.loss.sft_weight 1 --model.learning_rate 3e-5)
exec .venv/bin/python -m lit_align fit --config configs/kto_zero2.yaml "${short[@]}" "${new_style[@]}" "$@"
