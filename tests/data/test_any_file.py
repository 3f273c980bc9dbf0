"""Whatever a file holds, it gives sound rows whose counts add up, or an error that names it."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._errors import UserError
from tests.data.helpers import jsonl, row, train, write
from tests.data.test_formats import PAIRS, SINGLES
from tests.data.test_sources import FILES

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


def account_of(path, **options):
    try:
        split = train(path, max_length=48, skip_bad_rows=True, **options)
    except UserError as error:
        assert path in str(error)
        return None
    account = split.account
    assert Counter(account["read"]) == sum(map(Counter, account["dropped"].values()), Counter(account["kept"]))
    assert sum(map(Counter, account["cut"].values()), Counter()) <= Counter(account["kept"])
    assert Counter(account["kept"]) == Counter("desirable" if r.desirable else "undesirable" for r in split)
    for prepared in split:
        (completion,) = prepared.completions
        assert completion.scored[0] and len(completion.scored) == len(completion.ids)
        assert 0 < len(prepared.prompt) <= 48 - len(completion.ids)
    return account


@settings(max_examples=120)
@given(st.lists(st.sampled_from(SOUND).flatmap(changed), max_size=4), st.sampled_from(["auto", "plain"]))
def test_any_rows(folder, rows, rule):
    account = account_of(write(folder / "rows.jsonl", jsonl([row(), *rows])), chat_format=rule)
    if account:
        assert account["records"] == len(rows) + 1 <= sum(account["read"].values())


@settings(max_examples=150)
@given(st.sampled_from(sorted(FILES)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage(folder, name, where, removed, added):
    content = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    at = int(where * len(content))
    account_of(write(folder / name, content[:at] + added + content[at + removed :]))
