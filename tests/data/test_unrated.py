"""The sample of a log's unrated turns: what it holds, what it costs, and that it obeys the hold-out."""

import random

import pytest

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data import unrated
from lit_align._data.tokens.encoder import Encoder
from tests import single
from tests.data.helpers import bot, row, scored, tokenizer, user, with_tools


def call(number):
    return bot("", tool_calls=[{"type": "function", "function": {"name": "find", "arguments": {"order": number}}}])


def chat(number, rating=None, greeting=()):
    turns = [*greeting, user(f"Order {number}?"), call(number), {"role": "tool", "content": "sent"}]
    return {"messages": [*turns, bot(f"{number} is sent", rating=rating), user("Thanks"), bot(f"Bye {number}")]}


def prepared(rows, **settings):
    data = PreferenceDataModule(rows, spec=BatchSpec(with_tools(), paired=False, needs_kl=True), **settings)
    data.setup("validate" if settings.get("val_fraction") != 0 else None)
    return data.splits, data.unrated()


def records(*splits):
    return {split.origin(at)["record"] for split in splits for at in range(len(split))}


def replies(*splits):
    return sorted(scored(each.reply, with_tools())[0] for split in splits for each in split)


def test_each_unrated_turn_is_a_row_and_no_rated_one():
    _, turns = prepared([chat(1, 1), chat(2), chat(3, 0)], val_fraction=0)
    found = replies(*filter(None, turns))
    assert [text for text in found if "find" not in text] == [
        f"{text}<|im_end|>" for text in ("2 is sent", "Bye 1", "Bye 2", "Bye 3")
    ]
    assert sum("find" in text for text in found) == 3 and turns.train[0].partner is None


def test_unrated_rows_of_a_table_count_and_rated_data_has_none():
    rows = [row(f"Q{n}", f"A{n}", n % 2 == 0 if n < 10 else None) for n in range(50)]
    _, turns = prepared(rows)
    assert records(*turns) == set(range(10, 50)) and 4 <= len(turns.held_out) <= 20
    assert prepared(rows[:10])[1] == (None, None)


@pytest.mark.parametrize("greeting", [[], [user("hi"), bot("Hello")], [user("hi"), bot("Hello", rating=1)]])
@pytest.mark.parametrize("settings", [{}, {"hold_out_by": "user"}, {"hold_out_latest": "day"}])
def test_no_chat_or_user_is_on_both_sides(greeting, settings):
    rng = random.Random(0)
    rows = [chat(n, rng.choice([0, 1, None]), greeting) | {"user": rng.randrange(20), "day": n} for n in range(40)]
    splits, turns = prepared(rows, **settings)
    held = records(splits["val"], turns.held_out)
    trained = {
        split.origin(at)["record"]
        for split in (splits["train"], turns.train)
        for at in range(len(split))
        if split.example(at).prompt != [user("hi")]
    }
    assert not held & trained and held | trained == set(range(40))
    assert not set(turns.train.group) & set(turns.held_out.group)
    assert all(any("find" in text for text in replies(side)) for side in turns)
    if "hold_out_by" in settings:
        assert not {rows[at]["user"] for at in held} & {rows[at]["user"] for at in trained}
    if "hold_out_latest" in settings:
        assert max(trained) < min(held)


def test_the_turns_of_a_given_test_set_are_never_trained_on():
    _, turns = prepared([chat(n, n % 2) for n in range(8)], test=[chat(100, 1), chat(101)], val_fraction=0)
    assert len(turns.held_out) == 5 and all("10" in text for text in replies(turns.held_out))
    assert len(turns.train) == 16


def test_only_the_sample_is_tokenized_and_it_is_always_the_same(monkeypatch):
    rows = [chat(n, n % 2 if n < 10 else None) for n in range(1000)]
    fitted, fit = [], Encoder.fit
    monkeypatch.setattr(Encoder, "fit", lambda *args: fitted.append(1) or fit(*args))
    monkeypatch.setattr(unrated, "EXTRA_TURNS", 50)
    _, turns = prepared(rows)
    assert 60 <= sum(map(len, turns)) == len(fitted) - 10 <= 62
    assert min(records(*turns)) < 200 and max(records(*turns)) > 800
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert prepared(rows)[1].train.fingerprint == turns.train.fingerprint


def test_a_turn_that_the_template_cannot_write_stops_nothing():
    rows = [{"messages": [user(f"Q{n}"), bot("A", rating=n % 2), user("More"), call(n)]} for n in range(4)]
    data = PreferenceDataModule(rows, spec=BatchSpec(tokenizer(), paired=False, needs_kl=False))
    assert data.unrated() == (None, None) and len(data.splits["train"])


@pytest.mark.parametrize("before", [0, 8])
def test_a_log_that_gained_only_unrated_turns_does_not_resume_with_other_anchors(llama, tmp_path, before):
    def fit(unrated_rows, steps, ckpt_path=None):
        rows = [row(f"Q{n}", f"A{n}", n % 2 == 0 if n < 8 else None) for n in range(8 + unrated_rows)]
        job = single.trainer(max_steps=steps)
        job.fit(AlignmentModule(llama), PreferenceDataModule(rows, batch_size=2, val_fraction=0), ckpt_path=ckpt_path)
        return job

    fit(before, 1).save_checkpoint(tmp_path / "a.ckpt")
    assert fit(before, 2, tmp_path / "a.ckpt").global_step == 2
    with pytest.raises(UserError, match="sample of unrated turns has changed"):
        fit(20, 2, tmp_path / "a.ckpt")
