"""Time lit_align and TRL side by side: whole optimizer steps, through each one's real trainer.

Every contender runs in a process of its own, once a round, on the same model, tokens, KL partners, precision,
threads, fused AdamW, clipping and checkpointing. Loading, tokenizing and precomputing reference scores are not timed.

  ours          lit_align
  ours-N        the same with data.max_tokens=N
  trl           TRL on the same batches
  trl-N         TRL on the same rows and effective batch, in micro-batches of N; for DPO, sorted by length
  trl-fastest   trl-N for each N worth trying on this device
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import Any

import benchmark_run
import torch
from benchmark_work import SHAPES, build_steps, local_model, useful_flops

from lit_align._core import disk
from lit_align._core.errors import UserError

# On a CPU each run is forked from a process that has imported these, which takes longer than a step.
PRELOADED = ["lit_align.module", "peft", "trl.trainer.dpo_trainer", "trl.trainer.kto_trainer"]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    gpu = torch.cuda.is_available()
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"name, folder, or {' or '.join(SHAPES)}")
    add("--tokenizer", help="default: the model's. A random model needs one for --data")
    add("--loss", choices=["kto", "dpo"], default="kto")
    add("--data", help="anything that data.train takes. Default: made-up rows")
    lengths: dict[str, Any] = {"type": count, "nargs": "+", "default": [32, 224], "metavar": "N"}
    add("--prompt-tokens", **lengths, help="of made-up rows: one length, or a range (default: 32 224)")
    add("--completion-tokens", **lengths, help="likewise")
    add("--max-length", type=count, default=1024 if gpu else 512, help="of rows from --data")
    add("--batch-size", type=count, default=8, help="examples or pairs in an optimizer step")
    add("--steps", type=count, default=10 if gpu else 1, help="timed steps in a round")
    add("--rounds", type=count, default=3)
    add("--warmup", type=int, default=2 if gpu else 1, help="untimed full-size steps, after one on very short rows")
    add("--contenders", nargs="+", default=["ours", "trl", "trl-fastest"], metavar="NAME")
    add("--cache-reference", action="store_true", help="both sides compute the reference's scores first")
    add("--group-by-prompt", action=argparse.BooleanOptionalAction, help="data.group_by_prompt, for both sides")
    add("--group-by-conversation", action="store_true", help="likewise, of data.group_by_conversation")
    add("--lora", action="store_true", help="both sides train adapters of rank 16 on all linear layers")
    add("--anchor", type=float, help="our model.anchor. TRL has none, so only 0 gives the same losses")
    add("--compile", action="store_true", help="ours runs with model.compile. Give --warmup too")
    add("--gradient-checkpointing", action="store_true")
    add("--precision", choices=["32-true", "bf16-mixed"], default="bf16-mixed" if gpu else "32-true")
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    add("--threads", type=count, default=torch.get_num_threads())
    add("--seed", type=int, default=0, help="of the epoch, or of the made-up rows")
    add("--quick", action="store_true", help="default to one round of two small steps")
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write every figure to FILE after each run, or print only that",
    )
    if parser.parse_args(argv).quick:
        parser.set_defaults(rounds=1, steps=2, batch_size=4, prompt_tokens=[16, 48], completion_tokens=[16, 48])
    args = parser.parse_args(argv)
    if args.group_by_prompt and not args.data:
        parser.error("--group-by-prompt needs --data: made-up rows share no prompts")
    if args.model in SHAPES and args.data and not args.tokenizer:
        parser.error(f"{args.model} has no tokenizer for --data: pass --tokenizer")
    if args.device == "cuda" and not gpu:
        parser.error("--device cuda: torch sees no GPU")
    if args.warmup < 0:
        parser.error("--warmup must be 0 or more")
    if args.json not in (None, "-") and not Path(args.json).parent.is_dir():
        parser.error(f"--json: there is no folder {Path(args.json).parent}")
    return args


def micro_batches(args: argparse.Namespace) -> dict[str, int]:
    """The contenders by name, each with its micro-batch size."""
    smallest = 2 if args.loss == "kto" else 1  # TRL's KTO refuses 1
    allowed = [size for size in range(smallest, args.batch_size + 1) if args.batch_size % size == 0]
    known = {"ours": args.batch_size} | {f"trl-{size}": size for size in allowed}
    if allowed:
        known["trl"] = args.batch_size
    # A CPU gains little from a large batch and pays for all its padding. On a GPU any size may win.
    worth_trying = [size for size in allowed if args.device == "cuda" or size <= max(2, allowed[0])]
    chosen: dict[str, int] = {}
    for name in args.contenders:
        if name == "trl-fastest" and allowed:
            chosen |= {f"trl-{size}": size for size in worth_trying}
        elif name in known or re.fullmatch(r"ours-[1-9][0-9]*", name):
            chosen[name] = known.get(name, args.batch_size)
        else:
            raise UserError(
                f"{name} cannot run {args.loss} at batch size {args.batch_size}. Choose from {list(known)}."
            )
    return chosen


def run_once(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    if job["contender"].startswith("trl") and not find_spec("trl"):
        return {"error": "TRL is not installed"}
    (folder / "job.json").write_text(json.dumps(job))
    if status := in_a_process(folder, job["device"]):
        print((folder / "log").read_text(errors="replace")[-4000:], file=sys.stderr)
        return {"error": f"exit status {status}"}
    return json.loads((folder / "result.json").read_text())


def in_a_process(folder: Path, device: str) -> int | None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # or TRL uses all
    context: Any = multiprocessing.get_context("spawn" if device == "cuda" else "forkserver")
    context.set_forkserver_preload(PRELOADED)
    (folder / "log").write_text("")
    process = context.Process(target=benchmark_run.as_process, args=(folder,), daemon=True)
    process.start()
    process.join()
    return process.exitcode


def matmul_flops(args: argparse.Namespace) -> float:
    """The best FLOP/s of a large matrix product, in the dtype that the model computes in."""
    size = 8192 if args.device == "cuda" else 2048
    dtype = torch.float32 if args.precision == "32-true" else torch.bfloat16
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=args.device)
    seconds = []
    for _ in range(20 if args.device == "cuda" else 3):
        start = time.perf_counter()
        torch.matmul(left, right, out=out)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(time.perf_counter() - start)
    del left, right, out
    torch.cuda.empty_cache()
    return 2 * size**3 / min(seconds)


def summarize(rounds: list[dict[str, Any]], batch_size: int) -> dict[str, Any]:
    if failed := [run for run in rounds if "error" in run]:
        return failed[0]
    # Steps differ in length and rounds do not, so average within a round and take the median over rounds.
    seconds = [mean(run["seconds"]) for run in rounds]
    return {
        "seconds_per_step": {"median": median(seconds), "min": min(seconds), "max": max(seconds)},
        "passes_per_step": mean(rounds[0]["passes"]),
        "examples_per_second": batch_size / median(seconds),
        "peak_bytes": max(run["peak_bytes"] for run in rounds),
        "rounds": rounds,
    }


def ratios(results: dict[str, dict[str, Any]], name: str) -> dict[str, dict[str, Any]]:
    """One of ours over TRL at the same settings, and over the fastest TRL that ran."""
    ran = {other: result for other, result in results.items() if "error" not in result}
    speeds = {other: result["examples_per_second"] for other, result in ran.items() if other.startswith("trl")}
    rivals = {"same_settings": "trl"} if "trl" in speeds else {}
    if speeds.keys() - {"trl"}:
        rivals["fastest"] = max(speeds, key=speeds.__getitem__)
    return {
        kind: {
            "against": rival,
            "speed": ran[name]["examples_per_second"] / speeds[rival],
            "passes": ran[rival]["passes_per_step"] / ran[name]["passes_per_step"],
            "memory": ran[name]["peak_bytes"] / ran[rival]["peak_bytes"],
        }
        for kind, rival in rivals.items()
        if name in ran
    }


def measure(args: argparse.Namespace, folder: Path) -> Iterator[dict[str, Any]]:
    """The report so far, after each run. The contenders take turns, so that a busy minute slows them all."""
    contenders = micro_batches(args)
    torch.set_num_threads(args.threads)
    model, tokenizer = local_model(args, folder)
    warmup, timed = build_steps(args, model, tokenizer)
    job = vars(args) | {"model": model, "tokenizer": tokenizer, "warmup": warmup, "timed": timed}
    tokens = sum(len(row["prompt"]) + len(ids) for rows in timed for row in rows for ids in row["completions"])
    facts = {
        "format_version": 1,
        "settings": vars(args),
        "hardware": torch.cuda.get_device_name() if args.device == "cuda" else f"{platform.machine()} CPU",
        "versions": {name: version(name) for name in ("torch", "transformers", "lightning", "trl") if find_spec(name)},
        "tokens_per_step": tokens / args.steps,  # of each completion and its prompt
    }
    flops = {"useful_per_step": useful_flops(model, timed, args.cache_reference) / args.steps, "matmul_per_second": 0.0}
    runs: dict[str, list[dict[str, Any]]] = {}
    for turn in range(args.rounds):
        flops["matmul_per_second"] = max(flops["matmul_per_second"], matmul_flops(args))
        for name in reversed(contenders) if turn % 2 else contenders:
            if "error" in runs.get(name, [{}])[-1]:
                continue
            run = run_once(job | {"contender": name, "micro_batch": contenders[name]}, folder)
            runs.setdefault(name, []).append(run)
            outcome = run.get("error") or f"{mean(run['seconds']):.2f} s a step, {mean(run['passes']):,.0f} passes"
            print(f"round {turn + 1}, {name}: {outcome}", file=sys.stderr, flush=True)
            results = {name: summarize(rounds, args.batch_size) for name, rounds in runs.items()}
            for ours in (name for name in results if name.startswith("ours")):
                results[ours]["ratios"] = ratios(results, ours)
            # The formula is for a model that trains as a whole.
            for result in results.values():
                if not args.lora and (seconds := result.get("seconds_per_step")):
                    result["utilisation"] = flops["useful_per_step"] / seconds["median"] / flops["matmul_per_second"]
            yield facts | {"contenders": results, "ratios": ratios(results, "ours"), "flops": flops}


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """The final report. With --json FILE, the file holds what is known at every moment."""
    try:
        # Libraries print on stdout, which --json keeps for itself.
        with tempfile.TemporaryDirectory(prefix="lit_align_benchmark_") as folder, redirect_stdout(sys.stderr):
            for report in measure(args, Path(folder)):
                if args.json not in (None, "-"):
                    disk.write_text(Path(args.json), json.dumps(report, indent=2))
    except UserError as error:
        sys.exit(f"error: {error}")
    return report


def table(report: dict[str, Any]) -> str:
    settings, results = report["settings"], report["contenders"]
    lines = [
        "{loss} on {model}, {source}: batch {batch_size}, {precision}, {steps} steps x {rounds} rounds".format(
            **settings, source=settings["data"] or "made-up rows"
        ),
        f"{report['hardware']}, {settings['threads']} threads, TRL {report['versions'].get('trl', 'not installed')}",
        f"{'':14}{'s/step':>9}{'min':>9}{'max':>9}{'passes/token':>14}{'peak GiB':>10}{'last loss':>11}  scoring",
    ]
    for name, result in results.items():
        if "error" in result:
            lines.append(f"{name:14}failed: {result['error']}")
            continue
        seconds = "".join(f"{value:9.3f}" for value in result["seconds_per_step"].values())
        rest = f"{result['passes_per_step'] / report['tokens_per_step']:14.2f}{result['peak_bytes'] / 2**30:10.2f}"
        first = result["rounds"][0]
        lines.append(f"{name:14}{seconds}{rest}{first['losses'][-1]:11.4f}  {first['scoring']}")
    for name, result in results.items():
        for kind, ratio in result.get("ratios", {}).items():
            gains = "{speed:.2f}x the speed, {passes:.2f}x by counted passes, {memory:.2f}x the peak memory"
            lines.append(f"{name} against {ratio['against']} ({kind.replace('_', ' ')}): {gains.format(**ratio)}")
    if shares := [f"{name} {result['utilisation']:.0%}" for name, result in results.items() if "utilisation" in result]:
        peak = report["flops"]["matmul_per_second"] / 1e9
        lines.append(f"useful work, as a share of a matrix product's {peak:,.1f} GFLOP/s: {', '.join(shares)}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    report = compare(args)
    print(json.dumps(report, indent=2) if args.json == "-" else table(report))
    return any("error" in result for result in report["contenders"].values())


if __name__ == "__main__":
    sys.exit(main())
