"""What was trained on is never called held out, and something is held out wherever that is possible."""

import json
import random
import shutil
from dataclasses import replace

import lightning as L
import pytest
import yaml

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._core.errors import UserError
from lit_align._export.output_folder import MANIFEST
from lit_align._report.held_out import HeldOut
from lit_align.callbacks import Report
from tests.data.helpers import bot, row, splits, system, user

pytestmark = pytest.mark.usefixtures("few_resamples")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}


def records(split):
    return {split.origin(at)["record"] for at in range(len(split))}


def chat(number, openers, start=()):
    """A log whose every reply is rated."""
    turns = list(start)
    for at, text in enumerate([*openers, f"Q{number}", "And then?"]):
        turns += [user(text), bot(f"To {text}", rating=(number + at) % 2)]
    return {"messages": turns}


def test_a_chat_that_goes_on_in_another_set_stays_on_one_side():
    early = [row([user(f"Q{n}")], [bot("A")], n % 2 == 0) for n in range(40)]
    late = [row([user(f"Q{n}"), bot("A"), user("More")], [bot("B")], n % 2 == 0) for n in range(40)]
    found = splits({"early": early, "late": late}, val_fraction=0.25)
    assert len(found["val/early"]) == 10 and records(found["val/early"]) == records(found["val/late"])
    assert not records(found["val/early"]) & records(found["train"])


@pytest.mark.parametrize("openers", [["hi"], ["hi", "I need help"]])
@pytest.mark.parametrize("start", ["", "You are Sam.", "It is 9:{:02}.", "The user's name is U{}."])
def test_chats_that_start_with_one_rated_greeting_are_held_out_whole(openers, start):
    chats = [chat(n, openers, [system(start.format(n))] * bool(start)) for n in range(40)]
    found = splits(chats, val_fraction=0.25)
    train, val = found["train"], found["val"]
    assert len(records(val)) == 10 and not records(val) & records(train)
    trained = [train.example(at).prompt for at in range(len(train))]
    assert all(val.trained_on[at] for at in range(len(val)) if val.example(at).prompt in trained)
    assert (~val.trained_on).sum() >= 20


def test_a_shared_greeting_does_not_join_the_users():
    rows = [row(text, f"A{n}", n % 2 == 0) | {"user": n} for n in range(8) for text in ("hi", f"Q{n}", f"R{n}")]
    found = splits(rows, val_fraction=0.25, hold_out_by="user")
    trained, held = ({rows[at]["user"] for at in records(split)} for split in found.values())
    assert len(held) == 2 and not held & trained
    assert found["val"].trained_on.tolist() == [True, False, False] * 2


@pytest.mark.parametrize("seed", range(5))
def test_no_unflagged_prompt_and_no_user_is_on_both_sides(seed):
    rng = random.Random(seed)
    chats = [chat(rng.randrange(80), rng.choice([[], ["hi"], ["Hi "], ["yo"]])) for _ in range(50)]
    chats = [each | {"user": rng.randrange(25)} for each in chats]
    train, val = splits(chats, val_fraction=0.2, hold_out_by="user").values()
    assert not {chats[at]["user"] for at in records(train)} & {chats[at]["user"] for at in records(val)}
    assert not set(val.column("alike")[~val.trained_on]) & set(train.column("alike"))


def test_near_copies_are_resampled_as_one_prompt():
    rows = [row(f"Question {n}" + " " * copy, f"A{copy}") for n in range(5) for copy in range(4)]
    assert len(set(HeldOut(splits(None, test=rows)).group)) == 5


def fit(llama, data, steps=1, **options):
    module = AlignmentModule(llama)
    trainer = L.Trainer(max_steps=steps, limit_val_batches=0, **QUIET)
    trainer.fit(module, data, **options)
    return module, trainer


def test_a_stored_run_keeps_the_split_of_its_release(llama, tmp_path):
    chats = [chat(n, ["hi"] * (n < 20)) for n in range(40)]
    before = PreferenceDataModule(chats)
    before.settings = replace(before.settings, hold_out_rule="copies")
    fit(llama, before)[1].save_checkpoint(tmp_path / "old.ckpt")
    fresh, resumed = PreferenceDataModule(chats), PreferenceDataModule(chats)
    fit(llama, fresh)
    fit(llama, resumed, 2, ckpt_path=tmp_path / "old.ckpt")
    assert records(fresh.splits["val"]) != records(resumed.splits["val"]) == records(before.splits["val"])


PAIRS = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "bad", "user": n % 13} for n in range(65)]


def compared(llama, after, rows=PAIRS):
    return compare(llama, after, PreferenceDataModule(rows), report=Report(prompts=0))["held_out"]["rows"]


def test_compare_takes_the_models_own_split_or_refuses(llama, tmp_path):
    data = PreferenceDataModule(PAIRS, val_fraction=0.1, hold_out_by="user")
    module = fit(llama, data)[0]
    module.save_pretrained(tmp_path / "model")
    held = len(records(data.splits["val"]))
    assert compared(llama, tmp_path / "model") == compared(llama, module) == held != compared(llama, llama)
    with pytest.raises(UserError, match="trained on other rows.*Give data.test"):
        compared(llama, tmp_path / "model", PAIRS[1:])

    # An earlier release's export has no record, and its run's folder stands in for one.
    manifest = json.loads((tmp_path / "model" / MANIFEST).read_text())
    del manifest["judged"]["hold_out"]
    (tmp_path / "model" / MANIFEST).write_text(json.dumps(manifest))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"data": {"val_fraction": 0.1, "hold_out_by": "user"}}))
    counts = {"train": {"prompts": 65 - held, "desirable": 65 - held}, "val": {"prompts": held}}
    (tmp_path / "report.json").write_text(json.dumps({"data": counts}))
    assert compared(llama, tmp_path / "model") == held
    with pytest.raises(UserError, match="no record of rows that it held out"):
        compared(llama, shutil.copytree(tmp_path / "model", tmp_path / "elsewhere/model"))


def test_a_model_that_trained_on_every_row_has_no_part_to_compare_on(llama):
    with pytest.raises(UserError, match="Give data.test"):
        compared(llama, fit(llama, PreferenceDataModule(PAIRS, val_fraction=0))[0])
