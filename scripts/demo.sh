#!/usr/bin/env bash
# Sets up, then aligns SmolLM2-135M on the demo data with KTO under ZeRO-2. Arguments go to `fit`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# Under a third of an epoch is enough for this data: after that the loss is near 0.
short=(--trainer.max_steps 14 --model.warmup 4 --data.val_fraction 0.1)
exec .venv/bin/python -m lit_align fit --config configs/kto_zero2.yaml "${short[@]}" "$@"
