"""Whatever a file holds, it gives sound rows and accounts for the rest, or an error that names it, and no crash."""

import csv
import traceback
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lit_align
from lit_align._core.errors import UserError
from tests.data.helpers import jsonl, row, train, trl, write
from tests.data.test_formats import PAIRS, SINGLES
from tests.data.test_sources import FILES, ROWS

NAMES = (
    "prompt completion label chosen rejected messages system tools instruction input history output_a output_b "
    "preferred_output role content from value type text rating tool_calls function name"
)
KEYS = st.sampled_from(NAMES.split())
WORDS = ["", " ", "user", "assistant", "function_call", "text", "up", "[{", "[1]", "Human: a\n\nAssistant:", "x" * 60]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 0.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
SOUND = [record for _, record in SINGLES + PAIRS if not hasattr(record.get("prompt"), "dtype")]
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
# A line of JSONL, and what becomes of its examples: kept, or the reason to drop them, and their label.
FATES = {
    jsonl([row()]): [("kept", "desirable")],
    jsonl([row(label=False)]): [("kept", "undesirable")],
    jsonl([row(completion="x" * 60)]): [("kept", "desirable"), ("cut", "desirable")],
    jsonl([PAIR]): [("kept", "desirable"), ("kept", "undesirable")],
    jsonl([PAIR | {"rejected": "good"}]): [("tie", "desirable"), ("tie", "undesirable")],
    jsonl([row(prompt=" ", label=False)]): [("empty prompt", "undesirable")],
    jsonl([row(label=None)]): [("unrated", "unknown")],
    jsonl([row(label="perhaps")]): [("malformed", "unknown")],
    "{not JSON\n": [("malformed", "unknown")],
}


@st.composite
def changed(draw, value):
    """The value with one part, at any depth, replaced, added or removed."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 9)) == 9:
        return draw(VALUES)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    action = draw(st.sampled_from(["replace", "replace", "add", "remove"]))
    if action == "replace":
        value[key] = draw(changed(value[key]))
    elif action == "remove":
        del value[key]
    elif isinstance(value, dict):
        value[draw(KEYS)] = draw(VALUES)
    else:
        value.append(value[key])
    return value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any")


def is_our_crash(error):
    """Whether an exception that we did not mean to raise lies behind this one, and began in our own code."""
    while error.__cause__:
        error = error.__cause__
    if type(error).__module__.startswith("lit_align."):
        return False
    if isinstance(error, csv.Error | UnicodeError):  # raised in C, so the last frame is the caller's
        return False
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(Path(lit_align.__file__).parent)


def read(path, **options):
    """The file's rows, or None if it is refused."""
    try:
        split = train(path, max_length=48, skip_bad_rows=True, **options)
    except UserError as error:
        if is_our_crash(error):
            raise
        assert path in str(error)
        return None
    assert Counter(split.read_report["kept"]) == Counter("desirable" if r.desirable else "undesirable" for r in split)
    for prepared in split:
        (completion,) = prepared.replies
        assert completion.scored[0] and len(completion.scored) == len(completion.ids)
        assert 0 < len(prepared.prompt) <= 48 - len(completion.ids)
    return split


def total(counts_by_reason):
    return sum(sum(counts.values()) for counts in counts_by_reason.values())


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(FATES)), max_size=8))
def test_the_counts_are_those_of_the_rows_written(folder, lines):
    lines = [jsonl([row()]), *lines]
    account = read(write(folder / "rows.jsonl", "".join(lines))).read_report
    fates = [fate for line in lines for fate in FATES[line]]
    told = account["dropped"] | {"kept": account["kept"], "cut": account["cut"].get("reply cut", {})}
    assert {(fate, label): n for fate, counts in told.items() for label, n in counts.items()} == Counter(fates)
    assert account["read"] == Counter(label for fate, label in fates if fate != "cut")
    assert account["records"] == len(lines)


@settings(max_examples=250)
@given(st.sampled_from(SOUND).flatmap(changed), st.sampled_from(["auto", "plain"]))
def test_any_row_is_kept_or_counted_and_costs_no_other(folder, record, rule):
    split = read(write(folder / "rows.jsonl", jsonl([row(), record, row(label=False)])), chat_format=rule)
    assert split is not None
    first, *kept, last = [split.origin(index)["line"] for index in range(len(split))]
    assert (first, last, split.read_report["records"]) == (1, 3, 3) and set(kept) <= {2}
    examples = len(kept) + total(split.read_report["dropped"])
    assert examples >= 1 and sum(split.read_report["read"].values()) == examples + 2
    if "malformed" in split.read_report["dropped"]:
        assert examples == 1 and [bad["line"] for bad in split.read_report["malformed"]] == [2]


@settings(max_examples=150)
@given(st.sampled_from(sorted(FILES)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage_is_refused_or_told_or_stays_where_it_is(folder, name, where, removed, added):
    content = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    at = int(where * len(content))
    damaged = content[:at] + added + content[at + removed :]
    split = read(write(folder / name, damaged), chat_format="plain")
    if damaged == content:
        assert split is not None and trl(split) == ROWS
    if split is not None and not split.read_report["dropped"]:
        rows = trl(split)
        assert sum(written not in rows for written in ROWS) <= 2, "so few bytes reach into two rows at most"
