"""What became of every row, and what to tell the user about it."""

from collections import Counter, defaultdict
from functools import reduce
from typing import Any, TypedDict

MAX_LISTED = 1000  # malformed rows kept by name; all are counted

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
    flags: dict[str, int]  # by key of FLAGS
    plain: int  # kept rows that came as plain text
    malformed: list[dict[str, Any]]  # each with its `file`, `line` and `cause`
    mapped: list[str]  # those of `data.columns` that some row has
    columns: list[str]
    unused: list[str]  # the columns that no row was made from
    remarks: list[str]


class Tally:
    """The counts of a read that is under way, by label: desirable, undesirable, pair, or unknown."""

    def __init__(self) -> None:
        self.records = 0
        self.formats: Counter[str] = Counter()
        self.kept: Counter[str] = Counter()
        self.cut: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.dropped: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.flags: Counter[str] = Counter()
        self.plain = 0  # kept rows that came as plain text
        self.malformed: list[dict[str, Any]] = []
        self.seen: Counter[tuple[str, Any]] = Counter()  # by the parser
        self.together = False  # whether some prompt's replies made several pairs

    def add(self, other: "Tally") -> None:
        self.records += other.records
        self.plain += other.plain
        self.together |= other.together
        self.malformed += other.malformed[: MAX_LISTED - len(self.malformed)]
        for name in ("formats", "kept", "flags", "seen"):
            getattr(self, name).update(getattr(other, name))
        for mine, theirs in ((self.cut, other.cut), (self.dropped, other.dropped)):
            for reason, counts in theirs.items():
                mine[reason].update(counts)

    def count_record(self) -> None:
        self.records += 1

    def count_plain(self, rows: int) -> None:
        self.plain += rows

    def note_pairs(self, count: int) -> None:
        """Note how many pairs one prompt's replies made."""
        self.together |= count > 1

    def drop_kept(self, reason: str, label: str, cut: str | None) -> None:
        """Count a row as dropped that was counted as kept."""
        self.kept -= Counter([label])
        self.dropped[reason][label] += 1
        if cut:
            self.cut[cut] -= Counter([label])

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": ", ".join(name for name, _ in self.formats.most_common()),
            "records": self.records,
            "read": dict(sum(self.dropped.values(), self.kept)),
            "kept": dict(self.kept),
            "cut": {reason: dict(counts) for reason, counts in self.cut.items() if counts},
            "dropped": {reason: dict(counts) for reason, counts in self.dropped.items()},
            "flags": dict(self.flags),
            "plain": self.plain,
            "malformed": self.malformed,
            "unused": [name for kind, name in self.seen if kind == "column" and not self.seen["used", name]][:100],
        }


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
    if report["dropped"]:
        lines.append(f"rows dropped: {by_reason(report['dropped'])}")
    if report["cut"]:
        lines.append(f"rows shortened to {report['max_length']:,} tokens: {by_reason(report['cut'])}")
    lines += [f"skipped {row['file']}:{row['line']}: {row['cause']}" for row in report["malformed"][:10]]
    if len(report["malformed"]) > 10:
        lines.append("the inspect command lists more of the malformed rows")
    return lines + [f"{count:,} row{'s' * (count > 1)} with {FLAGS[flag]}" for flag, count in report["flags"].items()]
