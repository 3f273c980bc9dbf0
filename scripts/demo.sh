#!/usr/bin/env bash
# Sets up, then aligns SmolLM2-135M on the demo data with KTO under ZeRO-2. Arguments go to `fit`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# To save time on a CPU, it takes 100 of the 220 pairs, and each model writes 50 replies and not 200.
short=(--data.train 'demo[:100]' --report.prompts 50)
exec .venv/bin/python -m lit_align fit --config configs/kto_zero2.yaml "${short[@]}" "$@"
