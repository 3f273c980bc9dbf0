"""The `inspect` command: what would be trained, and what a log's thumbs follow, before any weights load."""

import html
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lit_align._core import disk
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, shown, visible
from lit_align._core.identity import hash_of_files
from lit_align._core.output import writing
from lit_align._core.stats import plain_auroc
from lit_align._data.formats.candidates import vote_of
from lit_align._data.prepare import judged_splits, unseen_prompts
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.read_report import ReadReport, by_label
from lit_align._data.tokens.split import Split

VERSION = 1  # of the JSON
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_EXAMPLES, _SHOWN_CHARACTERS = 3, 600
_MOST_ROWS = 10_000
_LAST_TOKENS = 256  # of a prompt. A long one ends with its question
_FOLDS = 5
_DOUBT = 10  # a token that so many prompts hold gets half of its weight


class Inspection(dict[str, Any]):
    """What `inspect --json` prints. As text, and in a notebook, it shows as the command's table."""

    def __init__(
        self, splits: dict[str, Split], spec: BatchSpec, steps_per_epoch: int | None, *, held_out: bool
    ) -> None:
        plan = {"steps_per_epoch": steps_per_epoch, "held_out_prompts": unseen_prompts(judged_splits(splits))}
        described = {role: _describe(split, spec) for role, split in splits.items()}
        super().__init__(json.loads(json.dumps({"version": VERSION, "splits": described, "plan": plan})))
        self._held_out = held_out  # the validation rows come from the training source

    def __str__(self) -> str:
        lines = []
        for role, report in self["splits"].items():
            lines += [*_lines(role, report, held_out=role.startswith("val") and self._held_out), ""]
        steps = self["plan"]["steps_per_epoch"]
        epoch = f"{steps:,} steps an epoch; " if steps else ""
        lines.append(f"plan: {epoch}{self['plan']['held_out_prompts']:,} held-out prompts")
        return "\n".join(map(visible, lines))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def dump(splits: dict[str, Split], name: str) -> None:
    """Write the training rows as TRL-format JSONL."""
    if "train" not in splits:
        raise UserError("--dump writes the training rows, and data.train is not set.")
    folder, file_name = os.path.split(os.path.expanduser(name))
    # The receipt holds the hash of the last dump.
    with writing(os.path.join(folder, f".{file_name}.dump")) as receipt, writing(os.path.expanduser(name)) as path:
        try:
            if path.exists():
                _require_earlier_dump(path, receipt, splits)
            with disk.replacing(path) as staged, staged.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{line}\n" for line in _dumped(splits["train"]))
            disk.write_text(receipt, hash_of_files([path]))
        except OSError as error:
            raise UserError(f"--dump cannot write {path}: {error.strerror}.") from error


def _dumped(split: Split) -> Iterator[str]:
    return (json.dumps(split.example(index).to_trl(inline=True), ensure_ascii=False) for index in range(len(split)))


def _require_earlier_dump(path: Path, receipt: Path, splits: dict[str, Split]) -> None:
    """Refuse to lose anything with a file: it must be the last dump, or hold no row that the data lacks."""
    files = [file for split in splits.values() for file in split.files]
    if shown(path) in files or any(os.path.exists(file) and path.samefile(file) for file in files):
        raise UserError(f"--dump would write over {path}, which is the data itself. Choose another file.")
    if receipt.is_file() and receipt.read_text() == hash_of_files([path]):
        return
    ours = {hash(line) for split in splits.values() for line in _dumped(split)}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if any(hash(line.strip()) not in ours for line in file if line.strip()):
            raise UserError(f"--dump would write over {path}, which is no earlier dump. Remove it, or choose another.")


def _describe(split: Split, spec: BatchSpec) -> dict[str, Any]:
    prompt, first = split.column("prompt_length"), split.column("first_length")
    good = int(split.desirable.sum())
    if spec.paired:
        rows, second = {"pair": good}, split.tokens - prompt - first
        replies, labels = np.concatenate([first, second]), np.repeat([True, False], len(split))
    else:
        rows, replies, labels = {"desirable": good, "undesirable": len(split) - good}, first, split.desirable
    lengths = {"prompt": prompt, "reply": replies, "row_before_cutting": split.column("uncut")}
    return {
        "rows": rows,
        "prompts": len(np.unique(split.group)),
        "account": split.read_report,
        **_repeats(split),
        "lengths": {name: _percentiles(values) for name, values in lengths.items()},
        "length_auroc": plain_auroc(replies, labels),
        "prompt_auroc": _prompt_auroc(split),
        "slices": {} if spec.paired else _by_slice(split),
        "longer_wins": float(np.mean(np.sign(first - second) + 1) / 2) if spec.paired else None,
        "examples": _examples(split, spec.tokenizer),
        "notes": split.notes,
        "warnings": split.warnings,
    }


def _percentiles(values: np.ndarray) -> dict[str, int]:
    return {name: int(np.percentile(values, at, method="nearest")) for name, at in _PERCENTILES.items()}


def _repeats(split: Split) -> dict[str, int]:
    """Rows that repeat an earlier one, and rows whose texts also come with the opposite label or order."""
    seen = Counter(map(vote_of, map(split.example, range(len(split)))))
    return {
        "duplicates": len(split) - len(seen),
        "contradictions": sum(count for (texts, label), count in seen.items() if (texts, not label) in seen),
    }


def _examples(split: Split, tokenizer: Any) -> list[dict[str, Any]]:
    """The first row of each label, then rows with other prompts, decoded as the model gets it."""
    labels, prompts = (np.unique(values, return_index=True)[1].tolist() for values in (split.desirable, split.group))
    indices = sorted(list(dict.fromkeys(labels + sorted(prompts)))[:_EXAMPLES])

    def decode(ids: Any) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    examples = []
    for row in (split[index] for index in indices):
        label = "desirable" if row.desirable else "undesirable"
        named = {"chosen": row.reply, "rejected": row.rejected} if row.rejected else {label: row.reply}
        replies = {}
        for label, reply in named.items():
            runs = groupby(zip(reply.ids.tolist(), reply.scored.tolist(), strict=True), key=lambda token: token[1])
            replies[label] = [{"text": decode(id for id, _ in run), "scored": scored} for scored, run in runs]
        examples.append({"source": row.source, "prompt": decode(row.prompt.tokens.tolist()), "replies": replies})
    return examples


def _lines(role: str, report: dict[str, Any], *, held_out: bool) -> list[str]:
    read = report["account"]
    table = [] if held_out else _read_table(read)
    table += [
        (f"in {role}", f"{by_label(report['rows'])}, with {report['prompts']:,} different prompts"),
        ("duplicates", f"{report['duplicates']:,} rows repeat an earlier row"),
        ("contradictions", f"{report['contradictions']:,} rows also come with the opposite label"),
    ]
    for name, values in report["lengths"].items():
        table.append((f"tokens, {name.replace('_', ' ')}", "  ".join(f"{at} {n:,}" for at, n in values.items())))
    if report["length_auroc"] is not None:
        bias = f"AUROC {report['length_auroc']:.2f} (0.5: it says nothing; above: longer is better)"
        if report["longer_wins"] is not None:
            bias += f"; the longer reply wins {report['longer_wins']:.0%} of pairs"
        table.append(("length as a predictor", bias))
    if report["prompt_auroc"] is not None:
        meaning = "0.5: it says nothing; above: some prompts get better thumbs than others"
        table.append(("prompt as a predictor", f"AUROC {report['prompt_auroc']:.2f} ({meaning})"))
    for name, part in report["slices"].items():
        table.append((f"thumbs up, {name} ", f"{part['desirable']:.0%} of {part['rows']:,}"))
    table += [("note", note) for note in report["notes"]] + [("warning", warning) for warning in report["warnings"]]
    lines = [f"{role}: {read['source']}", *(f"  {name:<28}{value}" for name, value in table)]
    for example in [] if held_out else report["examples"]:
        lines += [
            "",
            f"  {example['source']}, with scored tokens in [[ ]]",
            f"    {'prompt':<13}{_clip(example['prompt'])}",
        ]
        for label, runs in example["replies"].items():
            marked = (f"[[{_clip(run['text'])}]]" if run["scored"] else _clip(run["text"]) for run in runs)
            lines.append(f"    {label:<13}{''.join(marked)}")
    return lines


def _read_table(read: ReadReport) -> list[tuple[str, str]]:
    table = [
        ("format", read["format"]),
        ("read", f"{by_label(read['read'])} from {read['records']:,} records"),
    ]
    table += _log_lines(read["turns"])
    table.append(("kept", by_label(read["kept"])))
    for fate, reasons in (("cut", read["cut"]), ("dropped", read["dropped"])):
        total = by_label(sum(map(Counter, reasons.values()), Counter()))
        table.append((fate, f"{total}, among the kept" if fate == "cut" and reasons else total))
        table += [(f"  {reason}", by_label(counts)) for reason, counts in reasons.items()]
    return table + [("  skipped", f"{row['file']}:{row['line']}: {row['cause']}") for row in read["malformed"]]


def _clip(text: str) -> str:
    """Without the middle of a long text."""
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"


def _by_slice(split: Split) -> dict[str, dict[str, Any]]:
    """Return the number of rows and the share of thumbs up for each value of `data.slice_by`, the largest first."""
    labels = defaultdict(list)
    for name, desirable in zip(Keys([split.keys]).side_values("slice_by"), split.desirable, strict=True):
        if name is not None:
            labels[name].append(desirable)
    names = sorted(labels, key=lambda name: -len(labels[name]))
    return {name: {"rows": len(labels[name]), "desirable": float(np.mean(labels[name]))} for name in names}


def _prompt_auroc(split: Split) -> float | None:
    """Return how well the prompt's tokens alone predict the thumbs of other conversations, or None for too few rows.

    A token's weight is how much more often than usual the prompts that hold it got a thumb up.
    """
    rows = np.random.default_rng(0).permutation(len(split))[:_MOST_ROWS]
    desirable, fold = split.desirable[rows], split.conversation[rows] % _FOLDS
    if min(desirable.sum(), (~desirable).sum()) < 4 * _FOLDS:
        return None
    bags = [np.unique(split[row].prompt.tokens[-_LAST_TOKENS:]) for row in rows]
    sizes = np.array([len(bag) for bag in bags])
    tokens, owner = np.concatenate(bags), np.repeat(np.arange(len(rows)), sizes)
    results = []
    for held_out in (fold == number for number in range(_FOLDS)):
        known = ~held_out[owner]
        if not (held_out.any() and known.any()):
            continue
        surprise = desirable - desirable[~held_out].mean()
        weights = np.bincount(tokens, known * surprise[owner]) / (np.bincount(tokens, known) + _DOUBT)
        scores = np.bincount(owner, weights[tokens], len(rows)) / np.sqrt(np.maximum(sizes, 1))
        if (result := plain_auroc(scores[held_out], desirable[held_out])) is not None:
            results.append(result)
    return float(np.mean(results)) if results else None


def _log_lines(turns: dict[str, int]) -> list[tuple[str, str]]:
    """Return the lines on a log's replies, from the counts in its read report."""
    if not turns.get("replies"):
        return []
    rated, replies = turns.get("rated", 0), turns["replies"]
    lines = [("rated", f"{rated:,} of {replies:,} replies ({rated / replies:.1%})")]
    for kind, title in (("retry", "retries"), ("edit", "edits")):
        if count := turns.get(kind):
            agree, both = _agreement(turns, kind)
            check = f"they agree with {agree:,} of the {both:,} thumbs on the same replies ({agree / max(both, 1):.0%})"
            lines.append((title, f"{count:,}; {check if both else 'no thumb is on the same reply'}"))
    return lines


def trusted_signals(turns: dict[str, int]) -> list[str]:
    """Return the signals that agree with the thumbs clearly more often than chance."""
    trusted = []
    for kind in ("retry", "edit"):
        agree, both = _agreement(turns, kind)
        if both >= 20 and agree >= 0.75 * both:
            trusted.append(kind)
    return trusted


def _agreement(turns: dict[str, int], kind: str) -> tuple[int, int]:
    """Return how many thumbs agree with a signal, and how many are on a reply that has it."""
    agree = turns.get(f"{kind} agrees", 0)
    return agree, agree + turns.get(f"{kind} disagrees", 0)
