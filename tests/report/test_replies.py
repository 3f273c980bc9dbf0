import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._generation import sampling
from lit_align._generation.judge import Judge, JudgeSettings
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
    got = scores(tmp_path, ["hi", [{"role": "user", "content": "x" * 99}]], ["yes", "yes"])
    assert got == pytest.approx([logits(chat.format(text)).item() for text in ("hi", "x" * 99)], abs=1e-5)


def scores(folder, prompts=("hi",), replies=(" there",), label=None):
    return Judge(JudgeSettings(str(folder), label), CPU).scores(prompts, replies, list)


def test_a_classifier_is_asked_for_the_named_label_or_one_that_plainly_means_good(tmp_path):
    expected = classifier(tmp_path, ["safe", "toxic"], None)("hi there").log_softmax(-1).tolist()
    for label, column in ((None, 0), ("toxic", 1)):
        assert scores(tmp_path, label=label) == pytest.approx([expected[column]])
    with pytest.raises(UserError, match=r"one of \['safe', 'toxic'\]"):
        scores(tmp_path, label="kind")
    classifier(tmp_path, ["neutral", "toxic"], None)
    with pytest.raises(UserError, match="which label of the judge .* means good"):
        scores(tmp_path)


def test_labels_that_do_not_exclude_each_other_have_their_own_sigmoid_on_a_long_text(tmp_path):
    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    labels = {"id2label": {0: "correct", 1: "helpful"}, "problem_type": "multi_label_classification"}
    config = AutoConfig.for_model("roberta", max_position_embeddings=66, initializer_range=0.5, **sizes, **labels)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tiny.tokenizer(None).save_pretrained(tmp_path)
    logits = model(torch.tensor([tiny.tokenizer().encode("a" * 99 + " there")[-64:]])).logits[0]
    assert scores(tmp_path, ["a" * 99]) == pytest.approx([logits[1].sigmoid().log().item()], abs=1e-5)


def test_a_judge_may_be_an_adapter(llama, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path)
    ids = tiny.tokenizer().encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n there<|im_end|>\n")
    assert scores(tmp_path) == pytest.approx([model(torch.tensor([ids])).logits.item()], abs=1e-5)


def test_a_language_model_is_no_judge(llama):
    with pytest.raises(UserError, match="no trained classification head"):
        scores(llama)
