"""Files that look like something else: each gives the rows that were meant, or a message that names the cause."""

import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from lit_align._models.tokenizer import load_tokenizer
from tests.data.helpers import bot, jsonl, plain, row, splits, tokenizer, train, trl, user, write
from tests.data.test_sources import table

PAIR = {"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}
TEXTS = st.sampled_from(
    ["007", "1.50", "NA", "None", "a, b", 'it\'s "so"', "two\nlines", "é € 猫", "[1] x", "{x}", "a\\nb", " a\tb"]
)
TURNS = st.builds(lambda *texts: [user(texts[0]), bot(texts[1]), user(texts[2])], TEXTS, TEXTS, TEXTS)
REPLY = TEXTS.map(lambda text: [bot(text)])
SHAPES = [
    {"prompt": TEXTS, "completion": TEXTS, "label": st.booleans()},
    {"prompt": TURNS, "completion": REPLY, "label": st.booleans()},
    {"prompt": TURNS, "chosen": REPLY, "rejected": st.just([bot("bad")])},
    {"prompt": TEXTS, "completions": st.lists(TEXTS, min_size=2, max_size=2, unique=True), "scores": st.just([0.5, 2])},
]
PANDAS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path),
} | {
    f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
    for orient in ("records", "columns", "index", "split", "table")
}
DATASETS = {"b.csv": "to_csv", "b.jsonl": "to_json", "b.parquet": "to_parquet", "saved": "save_to_disk"}


@settings(max_examples=16)
@given(st.sampled_from(SHAPES).flatmap(lambda shape: st.lists(st.fixed_dictionaries(shape), min_size=1, max_size=3)))
def test_every_container_of_datasets_and_pandas_gives_the_same_examples(tmp_path_factory, rows):
    folder, data = tmp_path_factory.mktemp("containers"), datasets.Dataset.from_list(rows)
    for name, save in PANDAS.items():
        save(data.to_pandas() if len(rows) % 2 else pd.DataFrame(rows), folder / name)  # with numpy's arrays, or lists
    for name, method in DATASETS.items():
        getattr(data, method)(str(folder / name))
    expected = plain(rows)
    for source in (data, data.to_pandas(), *(folder / name for name in (*PANDAS, *DATASETS))):
        assert plain(source) == expected, source


def test_one_turn_in_a_cell_is_a_turn(tmp_path):
    cells = [[{"from": "human", "value": "Q"}], {"from": "gpt", "value": "good"}, {"from": "gpt", "value": "bad"}]
    file = write(tmp_path / "a.csv", table([["conversations", "chosen", "rejected"], map(json.dumps, cells)]))
    assert trl(train(file, paired=True)) == [PAIR]


def test_a_serialized_turn_behind_a_plain_prompt_is_never_trained_without_a_word(tmp_path):
    turn = json.dumps([bot("A")])
    split = train(write(tmp_path / "a.csv", table([["prompt", "completion", "label"], ["Q", turn, 1]])))
    assert trl(split) == [row([user("Q")], [bot("A")])] and "serialized turn" in split.warnings[0]
    split = train([row("Q", turn)], chat_format="plain")
    assert trl(split) == [row("Q", turn)] and "serialized turn" in split.warnings[0]


def test_arrows_padding_stays_out_of_tool_calls(tmp_path):
    def called(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return row([user("Q")], [bot("", tool_calls=[call])])

    rows = [called("tide", {"port": "quay"}), called("wind", {"knots": 3})]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert trl(train(tmp_path / "a.parquet", tok=load_tokenizer(tokenizer(), "chatml"))) == rows


def test_a_question_column_is_the_prompt():
    source = [{"question": "Q", "chosen": "It is good", "rejected": "It is bad"}]
    assert plain(source, paired=True) == [{"prompt": "Q", "chosen": "It is good", "rejected": "It is bad"}]


REFUSED = {
    "images.jsonl": (jsonl([row() | {"images": ["boat.jpg"]}]), "'images' holds images"),
    "headless.csv": ("Name a knot.,A bowline.,5\nHalf of nine?,Three.,1\n", "no header row"),
    "total.csv": ("prompt,completion,label\nQ,A,1\nTotal,,1\n", "3: the last row is a total"),
    "fence.jsonl": ("```json\n" + jsonl([row()]) + "```\n", "1: it is a Markdown code fence"),
    "other.jsonl": (
        jsonl([{"conversation": [{"input": "Q", "output": "A"}], "chosen": "good", "rejected": "bad"}]),
        r"in the column 'conversation'.*\{messages: null\}",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message):
        train(write(tmp_path / name, content))


def test_escape_codes_in_a_files_name_are_shown_as_text(tmp_path):
    file = write(tmp_path / "\x1b[31m.jsonl", jsonl([row()]) + "{oops\n")
    with pytest.raises(UserError, match="31m.jsonl:2") as refusal:
        train(file)
    split = train(file, skip_bad_rows=True)
    assert "\x1b" not in "".join([str(refusal.value), *split.notes, *split.warnings, split[0].source])


@pytest.mark.parametrize("crowded", "abcdefgh")
def test_a_crowded_prompt_leaves_the_held_out_share_near_or_warns(crowded):
    rows = [row(crowded if at < 30 else f"Q{at}", f"A{at}", at % 2 == 0) for at in range(100)]
    held = splits(rows, val_fraction=0.1)["val"]
    assert len(held) <= 15 or "data.val_fraction is 0.1" in held.warnings[0]
