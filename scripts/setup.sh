#!/usr/bin/env bash
# Makes .venv in the checkout and installs lit_align into it. Arguments are extras: `scripts/setup.sh dev`.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=$(IFS=,; echo "$*")
# pip takes a while even with nothing to do. Delete .venv/installed to run it again.
wanted="$PWD $extras $(cksum < pyproject.toml)"
grep -qsxF "$wanted" .venv/installed && exit
[ -x .venv/bin/python ] || python3 -m venv .venv
# The release that the tests and figures were made with. To use another, install it into .venv first.
.venv/bin/python -m pip show --quiet torch 2>/dev/null || .venv/bin/python -m pip install --quiet torch==2.13.0
.venv/bin/python -m pip install --quiet --editable ".${extras:+[$extras]}"
echo "$wanted" > .venv/installed
