#!/usr/bin/env bash
# Checks the GPU path and the verdict, then benchmarks random weights of a 1B shape: under 8 minutes, no network.
# Each part has a process and a time limit of its own, so one that fails or hangs costs no other its turn.
# Logs, figures and summary.txt go to $OUT as they come. Arguments go to the benchmark.
# It installs nothing: it uses $PYTHON, or .venv if `scripts/setup.sh dev` made one, or else `python`.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${OUT:-$root/lightning_logs/gpu}")
cd "$root"
python=python
[ ! -x .venv/bin/python ] || python=.venv/bin/python
python=${PYTHON:-$python}
export HF_DATASETS_CACHE="$out/cache" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

gpu=$("$python" -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)') ||
    { echo "There is no GPU that $python can use." >&2; exit 1; }
mkdir -p "$out" && echo "$gpu" | tee "$out/summary.txt" || exit 1

failed=0
has() { # PACKAGE WHAT_IS_LEFT_OUT
    "$python" -c 'import sys, importlib.util as u; sys.exit(u.find_spec(sys.argv[1]) is None)' "$1" && return
    echo "$1 is not installed, so $2" | tee -a "$out/summary.txt"
    return 1
}
part() { # NAME SECONDS ARGUMENTS
    local name=$1 limit=$2 start=$SECONDS status=0 outcome=passed
    timeout --kill-after 3 "$limit" "$python" "${@:3}" > "$out/$name.log" 2>&1 < /dev/null || status=$?
    case $status in
        0) ;;
        124 | 137) outcome="ran out of time or was killed, see $name.log" failed=1 ;;
        *) outcome="failed, see $name.log" failed=1 ;;
    esac
    echo "$name: $outcome ($((SECONDS - start)) s)" | tee -a "$out/summary.txt"
}
checks() { part "$1" "$2" -m pytest -v --tb=short --noconftest tests/test_gpu.py -k "$3"; }

has chardet "no text file is read" || true
checks kernels 50 "not a_run and not verdict"
checks verdict 35 verdict
checks runs 80 "a_run and not sharded"
if has deepspeed "the ZeRO runs are left out"; then
    checks zero2 45 sharded_zero2
    checks zero3 45 sharded_zero3
fi
checks fsdp2 40 sharded_fsdp2
rivals=(trl trl-4)
has trl "the benchmark times lit_align alone" || rivals=()
part benchmark 150 scripts/benchmark.py --model random-1b --precision bf16-mixed --rounds 1 \
    --contenders ours "${rivals[@]}" --json "$out/benchmark.json" "$@"
tail -n 12 "$out/benchmark.log"
exit $failed
