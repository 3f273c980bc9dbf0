#!/usr/bin/env bash
# The GPU tests, then the benchmark on random weights of a 1B shape in bf16. It needs no network, so it installs
# nothing: it uses .venv if `scripts/setup.sh dev` made one, or else `python`. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
python=python
[ ! -x .venv/bin/python ] || python=.venv/bin/python
export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
$python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "There is no GPU.")'
$python -m pytest -q tests/test_gpu.py
$python scripts/benchmark.py --model random-1b --precision bf16-mixed "$@"
