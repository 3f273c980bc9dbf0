"""What became of every row, and what to tell the user about it."""

from collections import Counter
from functools import reduce
from typing import Any, TypedDict

from lit_align._data.formats.columns import Seen

MAX_LISTED = 1000  # malformed rows, or columns, that are kept by name. All are counted

# What may be true of a kept row, and how a warning goes on after "N rows with".
FLAGS = {
    "special tokens": "the spelling of a special token in the text; it is encoded as ordinary text",
    "boundary moved": "no clean boundary between prompt and reply (a token spans it, or the template opens a reply "
    "in two ways); the whole reply is scored",
    "reply restored": "reply text that the chat template erases; it was put back",
    "text left out": "earlier replies or reasoning that the chat template does not show to the model",
    "reasoning left out": "reasoning in the reply that the chat template leaves out, so that it is not trained "
    "(see docs/templates.md)",
    "opening differs": "a reply that does not fit how the chat template opens it (it has no reasoning where the "
    "template starts some, or the other way round); set enable_thinking in chat_template_kwargs",
    "turn not ended": "a turn inside the reply that the chat template gives no end token, so that none is scored there",
    "template kwargs unused": "chat_template_kwargs that the chat template never reads",
    "empty reply": "an empty undesirable reply, so that only the end token is scored",
}


class ReadReport(TypedDict):
    """What became of a source's rows. `inspect --json` and the token cache hold it as it is."""

    source: str
    format: str
    max_length: int
    records: int
    read: dict[str, int]  # examples, by label
    kept: dict[str, int]
    cut: dict[str, dict[str, int]]  # by reason, then by label
    dropped: dict[str, dict[str, int]]
    feedback: dict[str, int]  # with `data.feedback`: the scores "joined", and the replies with "own_labels"
    flags: dict[str, int]  # by key of FLAGS
    plain: int  # kept rows that came as plain text
    malformed: list[dict[str, Any]]  # each with its `file`, `line` and `cause`
    turns: dict[str, int]  # of chat logs: "replies", "rated", each signal, and "SIGNAL agrees" or "disagrees"
    mapped: list[str]  # those of `data.columns` that some row has
    columns: list[str]
    unused: list[str]  # the columns that no row was made from
    remarks: list[str]


def counts_of(seen: Seen) -> dict[str, Any]:
    """Return the part of a `ReadReport` that counts. A label is desirable, undesirable, pair or unknown."""
    dropped, formats = _by_reason_and_label(seen.of("dropped")), Counter(seen.of("format"))
    malformed = list(seen.of("malformed"))[:MAX_LISTED]
    return {
        "format": ", ".join(name for name, _ in formats.most_common()),
        "records": seen["record", None],
        "read": dict(sum(map(Counter, dropped.values()), Counter(seen.of("kept")))),
        "kept": seen.of("kept"),
        "cut": _by_reason_and_label(seen.of("cut")),
        "dropped": dropped,
        "feedback": {},
        "flags": seen.of("flag"),
        "plain": seen["plain", None],
        "malformed": [{"file": file, "line": line, "cause": cause} for file, line, cause in malformed],
        "turns": seen.of("turns"),
        "mapped": list(seen.of("found")),
        "columns": list(seen.of("column"))[:MAX_LISTED],
    }


def _by_reason_and_label(counts: dict[tuple[str, str], int]) -> dict[str, dict[str, int]]:
    nested: dict[str, dict[str, int]] = {}
    for (reason, label), count in counts.items():
        nested.setdefault(reason, {})[label] = count
    return nested


def added(first: Any, second: Any) -> Any:
    """The sum of two counts, lists, or mappings of those."""
    if not isinstance(first, dict):
        return first + second
    return first | {key: added(first[key], value) if key in first else value for key, value in second.items()}


def joined(reports: list[ReadReport]) -> ReadReport:
    """The report of several sources together."""
    names = {key: ", ".join(dict.fromkeys(report[key] for report in reports)) for key in ("source", "format")}
    total: Any = reduce(added, reports)
    return total | names | {"max_length": reports[0]["max_length"]}


def by_label(counts: dict[str, int]) -> str:
    """As in "5 (3 desirable, 2 undesirable)"."""
    total = f"{sum(counts.values()):,}"
    if counts.keys() <= {"pair", "unknown"}:
        return total
    return f"{total} ({', '.join(f'{count:,} {label}' for label, count in sorted(counts.items()))})"


def by_reason(counts: dict[str, dict[str, int]]) -> str:
    return "; ".join(f"{reason}: {by_label(labels)}" for reason, labels in counts.items())


def warnings_of(report: ReadReport) -> list[str]:
    lines = list(report["remarks"])
    if report["feedback"].get("joined") and (own := report["feedback"]["own_labels"]):
        lines.append(f"{own:,} replies have no score in data.feedback, and keep the rating that the log gives them")
    if report["dropped"]:
        lines.append(f"rows dropped: {by_reason(report['dropped'])}")
    if report["cut"]:
        lines.append(f"rows shortened to {report['max_length']:,} tokens: {by_reason(report['cut'])}")
    lines += [f"skipped {row['file']}:{row['line']}: {row['cause']}" for row in report["malformed"][:10]]
    if len(report["malformed"]) > 10:
        lines.append("the inspect command lists more of the malformed rows")
    return lines + [f"{count:,} row{'s' * (count > 1)} with {FLAGS[flag]}" for flag, count in report["flags"].items()]
