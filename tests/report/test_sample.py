"""The `sample` command, and the log of replies during training."""

import json
from functools import partial
from itertools import takewhile

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from lit_align._core.batch import BatchSpec, Prompt
from lit_align._data.formats.example import Example
from lit_align._data.prompts import encode_prompts
from lit_align._data.settings import DataSettings
from lit_align._generation import decoding, kv_cache, sampling
from lit_align._generation.journal import Journal
from lit_align._models.tokenizer import end_tokens
from tests import families, tiny, vision
from tests.data.helpers import scored, train, user
from tests.data.test_templates import TEMPLATES, real
from tests.ranks import run, write_rows
from tests.report import judges
from tests.report.test_replies import greedy

PROMPTS = [f"{i} {'tea ' * (i % 4)}?" for i in range(10)]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def options(llama, tmp_path):
    return {
        "model.policy": llama,
        "data.train": write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS]),
        "judge": "tests.report.judges.vowels",
        "n": 3,
        "max_new_tokens": 6,
        "output": tmp_path / "scored.jsonl",
    }


def sample(options, **changes):
    options = options | changes
    result = run(options["output"].parent, options, "sample")
    assert result.error is None, result.error
    return read(options["output"])


def chat_ids(prompt):
    return np.array(tiny.tokenizer().encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"))


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.3, 1.0), (0.3, 0.5)])
def test_samples_follow_the_models_own_distribution(temperature, top_p):
    model, prompt, count = tiny.model(), np.array([5, 6, 7]), 3000
    model.generation_config.update(top_k=2, temperature=9.0, do_sample=True)
    replies = sampling.generate(
        model, tiny.tokenizer(), [Prompt(prompt)] * count, 1, sampling.Randomness(range(count), temperature, top_p)
    )
    drawn = np.bincount([reply.ids[0] if reply.ids else 2 for reply in replies], minlength=tiny.VOCAB)
    chance = (model(torch.tensor(prompt)[None]).logits[0, -1].detach().double() / temperature).softmax(-1).numpy()
    order = np.argsort(-chance)
    chance[order[np.searchsorted(chance[order].cumsum(), top_p) + 1 :]] = 0
    expected = count * chance / chance.sum()
    assert not drawn[chance == 0].any()
    bins = np.where(expected > 10, np.arange(tiny.VOCAB), order[0])
    observed, expected = (np.bincount(bins, counts)[np.unique(bins)] for counts in (drawn, expected))
    assert chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen2_5_vl"])
def test_no_reply_holds_the_image_token(name):
    model = vision.model(name).eval()
    token = model.config.image_token_id
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(token), 50.0))
    for randomness in (None, sampling.Randomness([0], top_p=0.5)):
        (reply,) = sampling.generate(model, tiny.tokenizer(), [Prompt(np.array([5, 6]))], 3, randomness)
        assert reply.ids and token not in reply.ids


def scrubbed(row):
    return {"prompt": row["question"].replace("ann@example.org", "someone"), "id": row["id"]}


def test_only_what_the_transform_returns_is_written(options):
    raw = {"question": "Write to ann@example.org.", "id": 7, "email": "ann@example.org"}
    write_rows(options["data.train"], [raw])
    (row,) = sample(options | {"data.transform": f"{__name__}.scrubbed"})
    assert row["id"] == 7 and "example.org" not in json.dumps(row)


def test_the_rows_hold_the_judges_scores_and_train_as_they_are(options, tmp_path):
    rows = sample(options)
    assert [row["prompt"] for row in rows] == PROMPTS
    assert all(len(set(row["completions"])) == 3 for row in rows)
    assert [row["scores"] for row in rows] == [judges.vowels(None, row["completions"]) for row in rows]
    fit = {"model.policy": options["model.policy"], "model.loss": "DPO", "data.train": options["output"]}
    assert run(tmp_path, fit | {"data.val_fraction": 0}).series("train/loss")[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize("form", ["chat", "plain"])
def test_a_prompt_is_answered_in_the_tokens_that_training_gives_it(options, form):
    rows = sample(options | {"data.chat_format": form}, n=1, temperature=1e-6)
    model, tokenizer = tiny.model(), tiny.tokenizer()
    for row in rows[:4]:
        prompt = chat_ids(row["prompt"]) if form == "chat" else np.array(tokenizer.encode(row["prompt"]))
        assert row["completions"] == [tokenizer.decode(greedy(model, prompt, 6)).partition("<|im_end|>")[0]]


def test_the_seed_decides_the_replies_and_the_batches_do_not(options, tmp_path):
    first = sample(options)
    assert sample(options, output=tmp_path / "alone.jsonl", batch_tokens=1) == first
    other = sample(options, output=tmp_path / "other.jsonl", seed_everything=1)
    assert all(ours["completions"] != theirs["completions"] for ours, theirs in zip(first, other, strict=True))


def test_a_stopped_job_goes_on_where_it_was_unless_its_settings_changed(options, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_align._generation.sample.CHUNK_REPLIES", 9)
    unbroken, add = sample(options, output=tmp_path / "unbroken.jsonl"), Journal.add

    def cut_short(journal, key, chunk):
        add(journal, key, chunk)
        if len(journal.known) == 3:
            journal.path.write_bytes(journal.path.read_bytes()[:-9])
            raise SystemExit(137)

    for seed, judged in ((0, PROMPTS[6:]), (1, PROMPTS)):
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", cut_short)
            assert run(tmp_path, options | {"seed_everything": seed}, "sample").code == 137
        assert not options["output"].exists()
        judges.calls.clear()
        assert sample(options) == unbroken
        assert [prompt for prompts, _ in judges.calls for prompt in prompts[::3]] == judged
        assert not list(tmp_path.glob(".*"))
        options["output"].unlink()


def test_prompts_that_leave_no_room_for_a_reply_are_counted_and_left_out(options, tmp_path):
    write_rows(options["data.train"], [{"prompt": "a"}, {"prompt": "b" * 490}, {"prompt": "a"}])
    result = run(tmp_path, options | {"judge": None}, "sample")
    assert "1 of 2 prompts are left out, being over 506 tokens" in result.printed
    assert [(row["prompt"], "scores" in row) for row in read(options["output"])] == [("a", False)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 0}, "--n must be at least 1"),
        ({"temperature": 0}, "--temperature must be above 0"),
        ({"data.train": None}, "Give data.train"),
        ({"output": __file__}, "already exists"),
        ({"judge": "tests.report.judges.absent"}, "cannot be imported"),
        ({"judge": "tests.report.judges.one_short"}, "29 scores for 30 replies"),
        ({"judge": "tests.report.judges.not_finite"}, "not finite"),
        ({"judge": "tests.report.judges.words"}, "one number for each reply"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(options, tmp_path, change, message):
    assert message in run(tmp_path, options | change, "sample").error
    assert not options["output"].exists()


def test_two_ranks_write_the_file_of_one(options, tmp_path, two_ranks):
    options |= {"n": 43, "max_new_tokens": 3}  # five chunks of two prompts
    results = two_ranks.run(partial(run, tmp_path, options, "sample"))
    assert [result.error for result in results] == [None, None]
    assert read(options["output"]) == sample(options, output=tmp_path / "alone.jsonl")


@pytest.mark.parametrize("strategy", ["auto", "deepspeed_stage_3", "fsdp2"])
def test_each_validation_logs_the_replies_of_its_weights(llama, tmp_path, two_ranks, strategy):
    options = {
        "model.policy": llama,
        "data.train": write_rows(tmp_path / "train.jsonl", tiny.pairs(8)),
        "data.val": write_rows(tmp_path / "val.jsonl", tiny.pairs(4, seed=1)),
        "model.loss": "DPO",
        "trainer.max_epochs": 2,
        "trainer.strategy": strategy,
        "trainer.callbacks": [
            {"class_path": "lit_align.callbacks.LogReplies", "init_args": {"prompts": 2, "max_new_tokens": 5}}
        ],
    }
    result = run(tmp_path, options) if strategy == "auto" else two_ranks.run(partial(run, tmp_path, options))[0]
    assert result.error is None, result.error
    logged, tokenizer = read(result.folder / "replies.jsonl"), tiny.tokenizer()
    assert [row["step"] for row in logged] == [1, 1, 2, 2]
    assert [row["prompt"] for row in logged[:2]] == [row["prompt"] for row in logged[2:]]
    model = AutoModelForCausalLM.from_pretrained(result.folder / "model")
    for row in logged[2:]:
        expected = greedy(model, np.array(tokenizer.encode(row["prompt"])), 5)
        assert row["reply"] == tokenizer.decode(expected).partition("<|im_end|>")[0]


def test_a_judge_may_be_async_skip_a_reply_and_read_the_row_whose_columns_are_kept(options, tmp_path):
    write_rows(
        options["data.train"], [{"id": at, "prompt": prompt, "letters": "a"} for at, prompt in enumerate(PROMPTS)]
    )
    rows = sample(options, judge="tests.report.judges.all_but_the_first")
    assert [row["id"] for row in rows] == list(range(10)) and rows[0]["scores"][0] is None
    assert train(rows, paired=True).read_report["dropped"]["unrated"] == {"unknown": 1}
    rows = sample(options, judge="tests.report.judges.wanted_letters", output=tmp_path / "letters.jsonl")
    assert all(row["scores"] == [reply.count("a") for reply in row["completions"]] for row in rows)
    fit = {"model.policy": options["model.policy"], "data.train": options["data.train"], "report.prompts": 2}
    write_rows(fit["data.train"], [row | {"letters": "a"} for row in tiny.pairs(12)])
    done = run(tmp_path, fit | {"report.judge": "tests.report.judges.wanted_letters", "report.max_new_tokens": 2})
    assert json.loads((done.folder / "report.json").read_text())["judge"]["prompts"] == 2


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_that_train_are_those_that_were_sampled(name):
    tok, rng = real(name), np.random.default_rng(0)
    end = end_tokens(tok)[0]
    drawn = [[token for token in rng.integers(len(tok), size=12).tolist() if token != end] for _ in range(2)]
    row = {"prompt": [user("Q")], "completions": tok.batch_decode(drawn), "scores": [1, 0], "ended": [True, False]}
    (found,) = train([row | {"completion_ids": [[*drawn[0], end], drawn[1]]}], paired=True, tok=tok)
    (prompt,) = encode_prompts([Example([user("Q")], ())], BatchSpec(tok, True, False), DataSettings(), 10**6)
    assert found.prompt.key == prompt.key and found.reply.scored.all() and found.rejected.scored.all()
    assert [found.reply.ids.tolist(), found.rejected.ids.tolist()] == [[*drawn[0], end], drawn[1]]


def test_without_its_tokens_a_cut_reply_still_gets_nothing_added():
    tok = real("qwen3_5_think")
    row = {"prompt": "Q", "completions": ["Hm.\n</think>\n\n4.5", "Hm, and th"], "scores": [1, 0]}
    edited = {"ended": [True, False], "completion_ids": [[5, 6], [7]]}
    for more in ({}, edited):
        (found,) = train([row | more], paired=True, tok=tok)
        assert scored(found.reply, tok) == ["Hm.\n</think>\n\n4.5<|im_end|>"] and scored(found.rejected, tok) == [
            "Hm, and th"
        ]


@pytest.mark.parametrize(
    "family", ["llama3", "gemma3", "qwen3_5", "qwen2_5_vl", "gpt_oss", "phi4", "nemotron_h", "lfm2", "rwkv"]
)
def test_a_reply_is_the_models_own_in_any_batch_and_under_any_generation_config(family):
    model = tiny.model("rwkv", attention_hidden_size=32) if family == "rwkv" else families.FAMILIES[family]()
    prompts = [Prompt(np.arange(5, 5 + length)) for length in (9, 6, 9, 11)]
    expected = [greedy(model, prompt.ids, 5) for prompt in prompts]
    ends = [2, expected[1][1]]
    model.generation_config.update(eos_token_id=ends, stop_strings=["x"], suppress_tokens=expected[0], max_time=0.0)
    replies = sampling.generate(model, tiny.tokenizer(), prompts, 5)
    assert [reply.ids for reply in replies] == [
        list(takewhile(lambda token: token not in ends, ids)) for ids in expected
    ]


def test_a_prompt_is_fed_once_and_a_reply_that_has_ended_no_more():
    model, fed = tiny.model(), []
    model.generation_config.eos_token_id = list(range(40))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    prompts = [Prompt(np.r_[100:120, start : start + 31]) for start in (50, 60) for _ in range(4)]
    replies = sampling.generate(model, tiny.tokenizer(), prompts, 40, sampling.Randomness(range(8)))
    assert all(reply.stopped for reply in replies)
    assert sum(fed) == 20 + 2 * 30 + sum(1 + len(reply.ids) for reply in replies)


@pytest.mark.parametrize("seed", range(4))
def test_a_sampled_reply_does_not_depend_on_the_prompts_beside_it(seed, monkeypatch):
    monkeypatch.setattr(kv_cache, "PROMPT_TOKENS", 30)
    model, random = tiny.model(), np.random.default_rng(seed)
    model.generation_config.eos_token_id = list(range(40))
    start = random.integers(50, 99, seed * 3)
    prompts = [Prompt(np.r_[start, random.integers(50, 52, random.integers(1, 12))]) for _ in range(9)]
    together = sampling.generate(model, tiny.tokenizer(), prompts, 24, sampling.Randomness(range(9)))
    monkeypatch.setattr(decoding, "can_shrink", lambda _: False)  # so transformers' own loop runs
    for number, prompt in enumerate(prompts):
        assert sampling.generate(model, tiny.tokenizer(), [prompt], 24, sampling.Randomness([number])) == [
            together[number]
        ]
