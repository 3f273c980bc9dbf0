#!/usr/bin/env bash
# Sets up, then runs the tests. They download nothing. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# By file: each file of tests/distributed shares one launch of its ranks. In order: those long files start early.
exec .venv/bin/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
