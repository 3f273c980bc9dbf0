"""Logs with retries, masks, tools and many rated turns."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._chat.control_tokens import ControlTokens
from lit_align._chat.templates import Template
from lit_align._core.batch import Batch
from lit_align._core.errors import UserError
from lit_align._data.formats.example import Example
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens import as_generated, render
from lit_align._scoring import Scorer
from lit_align._scoring.plan import Plan
from lit_align.losses import KTO
from tests import families, single, tiny, vision
from tests.data.helpers import bot, encoder_of, scored, system, train, trl, user, with_tools
from tests.data.test_templates import TEMPLATES, calls, real, result
from tests.scoring.test_families import alone

CPU = torch.device("cpu")


def linked(*turns):
    """Each is (id, parent, turn)."""
    return [turn | {"id": name, "parent_id": parent} for name, parent, turn in turns]


RETRY = linked(
    ("q", None, user("Q")),
    ("a", "q", bot("bad", rating="down")),
    ("b", "q", bot("good", rating="up")),
    ("r", "b", user("And?")),
    ("c", "r", bot("more", rating="up")),
)


def chat(exchanges, seed=0, words=6):
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(tiny.WORDS, k=words * size)) for _ in range(exchanges) for size in (1, 3))
    turns = [bot(text, rating=rng.random() < 0.5) if at % 2 else user(text) for at, text in enumerate(texts)]
    return {"messages": [system(f"Chat {seed}"), *turns]}


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_masked_turn_is_only_context(mask):
    turns = [
        user("Q"),
        bot("six", **mask),
        user("No."),
        bot("eight"),
        user("?"),
        bot("two", **mask),
        user("!"),
        bot("ok"),
    ]
    split = train([{"messages": turns}, {"messages": turns[:2]}], sft=True)
    assert scored(split[0].reply) == ["eight<|im_end|>", "ok<|im_end|>"]
    assert split.read_report["dropped"] == {"masked": {"desirable": 1}}
    pair = {"prompt": [user("Q")], "chosen": turns[1:4], "rejected": [bot("ten")]}
    row = train([pair], paired=True)[0]
    assert (scored(row.reply), scored(row.rejected)) == (["eight<|im_end|>"], ["ten<|im_end|>"])


def test_a_retry_follows_its_own_ancestors_in_any_order():
    expected = [([user("Q")], "bad", False), ([user("Q")], "good", True)]
    expected.append(([user("Q"), bot("good"), user("And?")], "more", True))
    for turns in (RETRY, RETRY[::-1]):
        found = [
            (row["prompt"], row["completion"][0]["content"], row["label"]) for row in trl(train([{"messages": turns}]))
        ]
        assert sorted(found, key=str) == sorted(expected, key=str)
    pairs = train([{"messages": RETRY}], paired=True)
    assert trl(pairs) == [{"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}]
    assert pairs.read_report["dropped"] == {"no other reply": {"unknown": 1}}


def test_sft_learns_each_turn_of_an_unrated_tree_once():
    turns = [{key: value for key, value in turn.items() if key != "rating"} for turn in RETRY]
    split = train([{"messages": [*turns, *linked(("d", "r", bot("again")))]}], sft=True)
    assert sorted(text for row in split for text in scored(row.reply)) == [
        f"{text}<|im_end|>" for text in ("again", "bad", "good", "more")
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": RETRY[:3] + RETRY[4:]}, "parent, 'r', is not in the conversation"),
        ({"messages": [*RETRY, RETRY[1]]}, "the same id"),
        ({"messages": linked(("a", "b", user("Q")), ("b", "a", bot("A", rating=1)))}, "their own ancestors"),
        ({"messages": [turn | {"rating": None} for turn in RETRY], "label": True}, "branches"),
        ({"messages": [user("Q"), bot("A", weight=-1)], "label": True}, "weight must be 0 or 1"),
    ],
)
def test_a_broken_log_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        train([row])


def test_unused_keys_of_turns_are_listed():
    split = train([{"messages": [user("Q") | {"mood": "calm"}, bot("A", rating=1, latency=3)]}])
    assert sorted(split.read_report["unused"]) == ["messages.latency", "messages.mood"]


def test_a_rating_can_cover_the_tool_calls_that_led_to_it():
    row = {"messages": [user("Q"), calls("Hull"), result("noon"), bot("At noon.", rating="up")]}
    turn, exchange = (train([row], tok=with_tools(), rating_covers=how)[0] for how in ("turn", "exchange"))
    assert scored(turn.reply, with_tools()) == ["At noon.<|im_end|>"]
    call, answer = scored(exchange.reply, with_tools())
    assert "Hull" in call and "noon" not in call and answer == "At noon.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
def test_a_turn_keeps_the_reasoning_that_its_template_erases_later(name):
    turns = [user("Nine?"), bot("4.5", reasoning_content="w1x"), user("Five?"), bot("2.5", reasoning_content="w2x")]
    first, second = train([{"messages": turns}], sft=True, tok=real(name))
    assert "w1x" in scored(first.reply, real(name))[0] and "w2x" in scored(second.reply, real(name))[0]
    assert "w1x" not in real(name).decode(second.prompt.ids)


def test_a_withdrawn_vote_does_not_count():
    votes = {"quality.responses": ["good", "bad"], "quality.responses.status": ["discarded", "submitted"]}
    argilla = train([{"prompt": "Q", "response": "A"} | votes], columns={"label": "quality.responses.0"})
    annotations = [{"was_cancelled": True, "result": []}, {"result": ["Bad"]}]
    studio = train(
        [{"prompt": "Q", "response": "A", "annotations": annotations}], columns={"label": "annotations.0.result"}
    )
    assert argilla.desirable.tolist() == studio.desirable.tolist() == [False]


def test_librechat_and_open_webui_need_no_transform():
    def message(name, text, *children, **more):
        return {"messageId": name, "isCreatedByUser": name == "q", "text": text, "children": list(children), **more}

    replies = [
        message("a", "bad", feedback={"rating": "thumbsDown"}),
        message("b", "good", feedback={"rating": "thumbsUp"}),
    ]
    nested = [{"messagesTree": [message("q", "Q", *replies, parentMessageId="0000")]}]
    flat = [{"messages": [message("q", "Q", parentMessageId="0"), *(r | {"parentMessageId": "q"} for r in replies)]}]
    history = {turn["id"]: turn | {"parentId": turn["parent_id"]} for turn in RETRY}
    snapshot = {"chat": {"chat": {"history": {"messages": history}, "messages": RETRY[:1]}}}
    feedback = [
        {"data": {"rating": r}, "meta": {"message_id": m}, "snapshot": snapshot} for m, r in (("a", -1), ("b", 1))
    ]
    for rows in (nested, flat, feedback):
        assert trl(train(rows, paired=True)) == [
            {"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}
        ]


def random_tree(rng):
    """Returns the log, and for each turn that must be scored, its path and label."""
    turns, expected, open_ends = [], [], [(None, [])]

    def add(parent, path, turn, **marks):
        turns.append(turn | marks | {"id": len(turns), "parent_id": parent})
        return turns[-1]["id"], [*path, turn]

    for number in range(rng.randint(2, 7)):
        at, path = rng.choice(open_ends[-2:])
        if not path or path[-1]["role"] == "assistant":
            at, path = add(at, path, user(f"{number} {rng.choice(tiny.WORDS)}"))
            open_ends.append((at, path))
        if rng.random() < 0.3:
            at, path = add(*add(at, path, calls(rng.choice(tiny.WORDS))), result("noon"))
        reply = bot(f"{rng.choice(tiny.WORDS)} {number}", **{"reasoning_content": "hm"} if rng.random() < 0.3 else {})
        rating, masked = rng.choice([True, False, None]) if number else True, number and rng.random() < 0.2
        open_ends.append(add(at, path, reply, rating=rating, **{"weight": 0} if masked else {}))
        if rating is not None and not masked:
            expected.append((path, reply, rating))
    return {"messages": turns}, expected


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3_5"])
def test_each_rated_turn_of_any_tree_scores_as_on_its_own_path(family):
    model, tok = families.FAMILIES[family](), with_tools()
    scorer = Scorer.choose(model)
    assert scorer.packed

    @settings(max_examples=6)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        row, expected = random_tree(rng)
        split = train([row], tok=tok)
        requests = [(row.prompt, row.reply) for row in split]
        found = [(tok.decode(row.prompt.ids), scored(row.reply, tok), row.desirable) for row in split]
        wanted = []
        for path, reply, rating in expected:
            opening = tok.apply_chat_template(path, tokenize=False, add_generation_prompt=True)
            wanted.append(
                (opening, [tok.apply_chat_template([*path, reply], tokenize=False)[len(opening) : -1]], rating)
            )
        assert sorted(found) == sorted(wanted)
        logps, gradients = alone(model, requests, [])
        model.zero_grad()
        got = scorer.logps(model, requests)
        (got @ torch.linspace(-1, 2, len(requests))).backward()
        torch.testing.assert_close(got, logps, rtol=1e-5, atol=1e-4)
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                torch.testing.assert_close(
                    weight.grad, gradients[name], rtol=1e-3, atol=1e-4 * (1 + weight.grad.abs().max())
                )

    check()


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")][::3])
def test_a_long_chat_has_the_tokens_of_its_rows_one_by_one(name):
    turns = chat(20, words=1)["messages"][1:]
    turns = [turn | {"reasoning_content": "hm"} if at % 6 == 1 else turn for at, turn in enumerate(turns)]
    split, encoder = train([{"messages": turns}], tok=real(name)), encoder_of(real(name))
    for at in range(len(split)):
        tokens = encoder.encode(split.example(at))
        assert (split[at].prompt.ids.tolist(), split[at].reply.ids.tolist()) == (tokens.prompt, tokens.replies[0].ids)
        assert len(split.example(at).prompt) == 2 * at + 1


def test_a_template_that_numbers_its_turns_gets_no_shortcut():
    tok = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", "{{ loop.index if m.role == 'user' }}{{ m.content }}"))
    split = train([chat(20, words=1)], tok=tok)
    assert all(split[at].prompt.ids.tolist() == encoder_of(tok).encode(split.example(at)).prompt for at in range(20))


def cost_of(rows, monkeypatch, **options):
    """The characters that go through the tokenizer, and the bytes of the cache."""
    characters, tokenize = [], ControlTokens.tokenize
    with monkeypatch.context() as patch:
        patch.setattr(
            ControlTokens, "tokenize", lambda self, text: characters.append(len(text)) or tokenize(self, text)
        )
        split = train(rows, **options)
    return sum(characters), split.table.paths[0].stat().st_size, split


def test_work_and_room_are_linear_in_the_turns(monkeypatch):
    short, long = (cost_of([chat(exchanges)], monkeypatch) for exchanges in (50, 500))
    assert long[0] < 12 * short[0] and long[1] < 12 * short[1]
    assert len(set(long[2].conversation)) == 1


def unrated(exchanges):
    return [{"role": turn["role"], "content": turn["content"]} for turn in chat(exchanges, words=1)["messages"]]


@pytest.mark.parametrize("kind", ["unrated", "with an image"])
def test_rendering_is_linear_in_the_turns(kind, monkeypatch, tmp_path):
    counts, own = [], Template._apply
    monkeypatch.setattr(
        Template, "_apply", lambda self, turns, *rest: counts.append(len(turns)) or own(self, turns, *rest)
    )
    spec = replace(AlignmentModule(vision.save(tmp_path)).batch_spec, max_positions=None, supervised=kind == "unrated")
    costs = []
    for exchanges in (50, 500):
        row = (
            {"messages": unrated(exchanges)} if spec.supervised else chat(exchanges, words=1) | {"image": vision.png(0)}
        )
        split = prepare(DataSettings([row], val_fraction=0), spec)["train"]
        costs.append(sum(counts) - sum(costs))
    assert costs[1] < 14 * costs[0]
    last = len(split) - 2 if len(split) > 1 else 0
    alone = encoder_of(spec.tokenizer, vision=spec.vision).encode(split.example(last))
    assert split[last].prompt.ids.tolist() == alone.prompt
    assert len(split[last].prompt.images) == (kind == "with an image")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")][::7])
def test_a_long_unrated_chat_is_scored_as_it_is_turn_by_turn(name, monkeypatch):
    turns = unrated(10)[1:]
    turns[9] |= {"weight": 0}

    def rows():
        encoder = encoder_of(real(name))
        example = Example(turns[:1], (turns[1:],))
        return [encoder.encode(part)[:2] for part in as_generated.stretches(example, encoder)]

    for module in (render, as_generated):
        monkeypatch.setattr(module, "NEARBY", 3)
    in_blocks = rows()
    for module in (render, as_generated):
        monkeypatch.setattr(module, "NEARBY", 100)
    assert in_blocks == rows()


def test_a_prompt_is_tokenized_and_stored_once_for_all_its_replies(monkeypatch):
    row = {"prompt": "tea " * 5000, "completions": [f"reply {at}" for at in range(30)], "scores": list(range(30))}
    characters, size, split = cost_of([row], monkeypatch, paired=True, pairing="all")
    assert len(split) == 435 and characters < 4 * len(row["prompt"]) and size < 30 * len(row["prompt"])
    tokens = encoder_of(tiny.tokenizer()).encode(Example(row["prompt"], ("reply 1", "reply 0")).as_chat())
    assert [split[434].prompt.ids.tolist(), split[434].rejected.ids.tolist()] == [tokens.prompt, tokens.replies[1].ids]


def fed_tokens(batch: Batch):
    requests = [(row.prompt, row.reply) for row in batch.rows]
    return (
        Plan([row.prompt for row in batch.rows], CPU).stream(requests, feed_trunks=True).ids.numel() if requests else 0
    )


def test_predict_feeds_a_conversation_once_and_writes_its_last_turns(tmp_path):
    module = AlignmentModule(tiny.save(tmp_path, max_position_embeddings=4096))
    rows = [chat(40, words=1)]
    data = PreferenceDataModule(rows, spec=module.batch_spec)
    whole = len(module.batch_spec.tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"])
    assert sum(map(fed_tokens, data.predict_dataloader())) < 1.1 * whole
    records = sum(single.trainer().predict(module, data), [])
    last = data.splits["predict"][39]
    assert records[39]["logp"] == pytest.approx(single.logp(module.policy, last.prompt, last.reply), abs=1e-3)
    assert [turn["content"] for turn in records[39]["prompt"]] == [t["content"] for t in rows[0]["messages"][-32:-1]]


@pytest.mark.parametrize("balance", ["none", "auto"])
@pytest.mark.parametrize("layout", [{"batch_size": 32}, {"global_batch_size": 64, "max_tokens": 4096}])
def test_an_epoch_computes_each_conversation_about_once(tmp_path, layout, balance):
    rows = [chat(16, seed) for seed in range(24)]
    spec = AlignmentModule(tiny.save(tmp_path, max_position_embeddings=4096)).batch_spec
    data = PreferenceDataModule(rows, val_fraction=0, group_by_conversation=True, balance=balance, spec=spec, **layout)
    batches = list(data.train_dataloader())
    whole = sum(len(spec.tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in rows)
    assert sum(map(fed_tokens, batches)) <= 1.4 * whole
    assert max(map(fed_tokens, batches)) <= layout.get("max_tokens", np.inf)
    assert {index for batch in batches for index in batch.index} == set(range(16 * 24))
    if balance == "auto":
        steps = {batch.micro_step.step_index for batch in batches}
        assert all(data.splits["train"].desirable[list(step)].mean() == 0.5 for step in steps)


def test_a_grouped_step_equals_one_of_single_rows(tmp_path):
    policy, weights = tiny.save(tmp_path, max_position_embeddings=4096), []
    for layout in ({"batch_size": 1}, {"max_tokens": 600}):
        module = AlignmentModule(
            policy, loss=KTO(kl_from="previous_step"), optimizer=torch.optim.SGD, learning_rate=0.05
        )
        rows = {name: [chat(4, seed, words=2) for seed in seeds] for name, seeds in (("a", (0, 1)), ("b", (2, 3)))}
        options = {"global_batch_size": 8, "group_by_conversation": True, "mix": {"a": 0.5, "b": 0.5}}
        single.trainer(max_epochs=1).fit(module, PreferenceDataModule(rows, val_fraction=0, **options | layout))
        weights.append(module.policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
