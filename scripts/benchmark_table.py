"""Make the table of docs/performance.md: comparisons whose rows share TRL's runs.

Each comparison's figures go to OUTPUT/NAME.json after every run, and the table to OUTPUT/table.md after every
comparison. Other arguments go to benchmark.py.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import benchmark


class Comparison(NamedTuple):
    """One call of benchmark.py."""

    data: str
    options: str
    rivals: str
    rows: dict[str, str]  # the title of each contender of ours


COMPARISONS = {
    "kto": Comparison("thumbs", "", "trl trl-fastest", {"ours": "KTO on `thumbs`"}),
    "dpo": Comparison("pairs", "--loss dpo", "trl trl-fastest", {"ours": "DPO on `pairs`"}),
    "lora": Comparison("pairs", "--loss dpo --lora", "trl-fastest", {"ours": "DPO on `pairs` with LoRA"}),
    "lora-ungrouped": Comparison(
        "pairs", "--loss dpo --lora --no-group-by-prompt", "trl-fastest", {"ours": "the same, not grouped"}
    ),
    "rag": Comparison("rag", "--loss dpo --max-length 8192", "trl-1", {"ours": "DPO on `rag`, whole rows"}),
    "chats": Comparison(
        "chats",
        "--group-by-conversation --batch-size 16 --max-length 2048",
        "trl-fastest",
        {"ours": "KTO on `chats`, grouped by conversation"},
    ),
}
COLUMNS = ["work", "ours", "TRL at its fastest", "gain", "TRL, same settings", "gain"]


def row(title: str, name: str, report: dict[str, Any]) -> list[str]:
    results = report["contenders"]

    def cost(contender: str) -> str:
        result = results[contender]
        passes = result["passes_per_step"] / report["tokens_per_step"]
        return (
            f"{result['seconds_per_step']['median']:.1f} s, {passes:.1f} passes, {result['peak_bytes'] / 2**30:.1f} GiB"
        )

    if failed := [f"{other} failed: {result['error']}" for other, result in results.items() if "error" in result]:
        title += f" ({'; '.join(failed)})"
    cells = [title, cost(name) if "rounds" in results.get(name, {}) else ""]
    for kind in ("fastest", "same_settings"):
        ratio = results.get(name, {}).get("ratios", {}).get(kind)
        cells += [cost(ratio["against"]), f"{ratio['speed']:.2f}x"] if ratio else ["", ""]
    return cells


def table(output: Path) -> str:
    """Of all the comparisons in the folder, so that one can be run again alone."""
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, comparison in COMPARISONS.items():
        if (path := output / f"{name}.json").exists():
            rows += [row(title, ours, json.loads(path.read_text())) for ours, title in comparison.rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--thumbs", required=True, help="labelled replies")
    parser.add_argument("--pairs", required=True, help="preference pairs")
    parser.add_argument("--rag", help="preference pairs behind long prompts. Without them, that row is left out")
    parser.add_argument("--chats", help="chats with many rated turns, likewise")
    parser.add_argument("--output", type=Path, default=Path("lightning_logs/benchmark"))
    parser.add_argument("--only", nargs="+", choices=list(COMPARISONS), default=list(COMPARISONS))
    args, rest = parser.parse_known_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in args.only:
        data, options, rivals, rows = COMPARISONS[name]
        if getattr(args, data) is None:
            continue
        files = ["--data", getattr(args, data), "--json", str(args.output / f"{name}.json")]
        report = benchmark.compare(
            benchmark.parse([*options.split(), "--contenders", *rows, *rivals.split(), *files, *rest])
        )
        failed |= any("error" in result for result in report["contenders"].values())
        print(benchmark.table(report), end="\n\n", flush=True)
        (args.output / "table.md").write_text(table(args.output))
    print(table(args.output))
    return failed


if __name__ == "__main__":
    sys.exit(main())
