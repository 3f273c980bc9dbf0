import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._generation import sampling
from lit_align._generation.judge import Judge
from lit_align._report import replies
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("ids", "expected"), [([], 0), ([1, 1], 0), ([1, 2, 3, 4], 0), ([1] * 6, 3 / 4), ([1, 2, 3, 1, 2, 3], 1 / 4)]
)
def test_repetition(ids, expected):
    assert replies.repetition(ids) == expected


@torch.no_grad()
def greedy(model, prompt, count):
    ids = prompt.tolist()
    for _ in range(count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_batched_replies_equal_a_plain_greedy_loop_whatever_the_model_asks_for(kind):
    model, rng = tiny.model(kind), np.random.default_rng(0)
    prompts = [rng.integers(3, tiny.VOCAB, size) for size in (40, 3, 7, 5)]
    expected = [greedy(model, prompt, 6) for prompt in prompts]
    end = expected[1][-1]
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, eos_token_id=[end])
    got = sampling.generate(model, tiny.tokenizer(), [Prompt(ids) for ids in prompts], 6)
    assert [reply.ids for reply in got] == [ids[: ids.index(end)] if end in ids else ids for ids in expected]
    assert [reply.stopped for reply in got] == [end in ids for ids in expected]


def test_generation_stays_within_the_models_positions():
    model = tiny.model("gpt2", max_position_embeddings=16)
    (reply,) = sampling.generate(model, tiny.tokenizer(), [Prompt(np.arange(3, 18))], 64)
    assert reply.ids == greedy(model, np.arange(10, 18), 8)


def classifier(folder, labels, template):
    config = tiny.model(max_position_embeddings=64).config
    config.id2label = dict(enumerate(labels))
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return lambda text: model(torch.tensor([tiny.tokenizer().encode(text)[-64:]])).logits[0].detach()


def test_a_reward_model_reads_the_chat_and_a_long_one_keeps_its_end(tmp_path):
    logits = classifier(tmp_path, ["score"], tiny.CHATML)
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n"
    got = Judge(str(tmp_path), None, CPU).scores(["hi", [{"role": "user", "content": "x" * 99}]], ["yes", "yes"])
    assert got == pytest.approx([logits(chat.format(text)).item() for text in ("hi", "x" * 99)], abs=1e-5)


def test_a_classifier_is_asked_for_its_last_label_or_the_named_one(tmp_path):
    expected = classifier(tmp_path, ["safe", "toxic"], None)("hi there").log_softmax(-1).tolist()
    for label, column in ((None, 1), ("safe", 0)):
        assert Judge(str(tmp_path), label, CPU).scores(["hi"], [" there"]) == pytest.approx([expected[column]])
    with pytest.raises(UserError, match=r"one of \['safe', 'toxic'\]"):
        Judge(str(tmp_path), "kind", CPU)


def test_a_language_model_is_no_judge(llama):
    with pytest.raises(UserError, match="no trained classification head"):
        Judge(llama, None, CPU)
