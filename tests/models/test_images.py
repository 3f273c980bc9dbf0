"""Rows with images are scored as the model and its processor score them, and a job with them works from end to end."""

import io
import json
from collections import Counter

import pytest
import torch
import transformers
from PIL import Image

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._scoring import Scorer
from lit_align._scoring.features import Features
from lit_align.losses import DPO, KTO
from tests import single, vision
from tests.data.helpers import bot, user
from tests.ranks import run, run_arguments, write_rows

RED, BLUE, TALL = vision.png(0), vision.png(1), vision.png(2, (24, 60))
LOOK = "Look at this picture, and tell me what there is to see: "
PROMPTS = [
    [LOOK, RED, " Well?"],
    [LOOK, BLUE, " Well?"],  # the same words
    [LOOK, RED, " And then at this one, which is of another size? ", TALL],
    [TALL],
    [LOOK, "nothing"],
]


@pytest.fixture(autouse=True)
def without_videos():
    with vision.without_videos():
        yield


def chat(pieces, wrap=lambda content: content):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": wrap(p)} for p in pieces]
    return [user(parts)]


def own_inputs(processor, pieces):
    turns = chat(pieces, lambda content: Image.open(io.BytesIO(content)))
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(turns, **options))


def own_logp(model, processor, pieces, reply):
    inputs = own_inputs(processor, pieces)
    ids = torch.tensor([processor.tokenizer.encode(reply + "<|im_end|>")])
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(name, torch.zeros_like(ids))
        inputs[name] = torch.cat([inputs[name], more], 1)
    logits = model(**inputs, use_cache=False).logits[0, -ids.size(1) - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids.T).sum()


def gradient(model, logps):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found = torch.autograd.grad(logps @ torch.linspace(-1, 2, len(logps)), weights, allow_unused=True)
    return torch.cat([each.flatten() for each in found if each is not None])


@pytest.mark.parametrize("name", vision.NAMES)
def test_log_probs_gradients_and_replies_are_the_models_own(name, tmp_path):
    if name == "mistral3":
        pytest.importorskip("torchvision", reason="its processor does not import without it")
    folder = vision.save(tmp_path, name)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    module = AlignmentModule(folder, loss=DPO())
    module.configure_model()
    model = module.policy
    rows = [{"prompt": chat(pieces), "chosen": [bot("a cat")], "rejected": [bot("tea")]} for pieces in PROMPTS]
    split = prepare(DataSettings(rows, val_fraction=0), module.batch_spec)["train"]
    requests = [(split[at].prompt, reply) for at in range(5) for reply in (split[at].reply, split[at].rejected)]
    scorer = Scorer.choose(model, torch.device("cpu"), 1)
    scored = scorer.score(model, requests, [(prompt, split[0].rejected) for prompt, _ in requests[::2]])
    expected = torch.stack([own_logp(model, processor, p, reply) for p in PROMPTS for reply in ("a cat", "tea")])

    assert abs(expected[0] - expected[2]) > 2e-3, "the image makes no difference"
    torch.testing.assert_close(scored.main, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(scored.detached, expected[1::2], rtol=0, atol=1e-4)
    torch.testing.assert_close(gradient(model, scored.main), gradient(model, expected), rtol=1e-4, atol=1e-4)

    own = model.generate(**own_inputs(processor, PROMPTS[2]), do_sample=False, max_new_tokens=4)[0, -4:]
    assert module.generate([chat(PROMPTS[2])], max_new_tokens=4) == [processor.tokenizer.decode(own)]


def first_prompt(module, pieces):
    rows = [{"prompt": chat(pieces), "chosen": [bot("a cat")], "rejected": [bot("tea")]}]
    return prepare(DataSettings(rows, val_fraction=0), module.batch_spec)["train"][0].prompt.tokens.tolist()


@pytest.mark.parametrize(
    ("name", "settings", "image_tokens"),
    [
        ("qwen2_5_vl", {"max_pixels": 100}, 3),  # 24 by 60 pixels become 4 by 12, in tokens of 4 by 4
        ("qwen2_5_vl", {"size": {"shortest_edge": 16, "longest_edge": 100}}, 3),
        ("qwen3_vl", {"size": {"longest_edge": 100}}, 3),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}, 16),  # the image and three crops
    ],
    ids=str,
)
def test_processor_settings_take_effect_and_the_export_keeps_them(name, settings, image_tokens, tmp_path):
    folder = vision.save(tmp_path / "base", name)
    if name.startswith("qwen"):  # as Qwen publishes it
        file = tmp_path / "base" / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 16, "max_pixels": 400}))
    module = AlignmentModule(folder, loss=DPO(), processor_kwargs=settings)
    trained = first_prompt(module, [TALL])
    assert trained.count(module.batch_spec.vision.token) == image_tokens
    single.fit(module, [{"prompt": chat([TALL]), "chosen": [bot("a")], "rejected": [bot("b")]}], max_steps=1)
    module.save_pretrained(tmp_path / "export")
    served = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert own_inputs(served, [TALL])["input_ids"][0].tolist() == trained


def test_an_image_that_the_processor_refuses_is_one_malformed_row(tmp_path):
    spec = AlignmentModule(vision.save(tmp_path, "qwen2_5_vl"), loss=KTO()).batch_spec
    rows = [{"prompt": "?", "image": i, "completion": "yes", "label": True} for i in (RED, vision.png(0, (900, 2)))]
    with pytest.raises(UserError, match=r":2: the processor refuses an image of 900 by 2"):
        prepare(DataSettings(rows, val_fraction=0), spec)
    assert len(prepare(DataSettings(rows, val_fraction=0, skip_bad_rows=True), spec)["train"]) == 1


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_is_trained_and_exported(file, tmp_path):
    folder, path = vision.save(tmp_path / "base"), tmp_path / "base" / file
    template = "Be brief. " + (tmp_path / "base" / "chat_template.jinja").read_text()
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"chat_template": template}))
    module = AlignmentModule(folder, loss=DPO())
    module.configure_model()
    module.save_pretrained(tmp_path / "export")
    for model in (folder, tmp_path / "export"):
        served = transformers.AutoProcessor.from_pretrained(model)
        assert own_inputs(served, [RED])["input_ids"][0].tolist() == first_prompt(module, [RED])
    assert served.tokenizer.chat_template == template  # which a server takes for a request with tools


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("smolvlm"))


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 2}}, {"gradient_checkpointing": True}], ids=str)
def test_a_kto_step_shows_the_tower_each_image_once_and_keeps_none(smolvlm, settings, monkeypatch):
    seen, held = Counter(), []
    tower, features_of = transformers.Idefics3Model.get_image_features, Features.of

    def counted(self, pixel_values, pixel_attention_mask=None, **options):
        seen[float(pixel_values.sum())] += 1
        return tower(self, pixel_values, pixel_attention_mask, **options)

    def measured(self, image):
        held.append(len(self._seen))
        return features_of(self, image)

    monkeypatch.setattr(transformers.Idefics3Model, "get_image_features", counted)
    monkeypatch.setattr(Features, "of", measured)
    images = [vision.png(seed) for seed in range(12)]
    rows = [{"prompt": "?", "image": i, "completion": c, "label": c == "yes"} for i in images for c in ("yes", "no")]
    data = {"global_batch_size": 4, "batch_size": 2, "group_by_prompt": True}
    single.fit(AlignmentModule(smolvlm, loss=KTO(), **settings), rows, data, max_epochs=1)
    assert sorted(seen.values()) == [1] * 12
    assert max(held) <= 2


def test_a_job_with_images_reports_exports_predicts_and_samples(smolvlm, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", vision.pairs(tmp_path, 16))
    options = {"model.policy": smolvlm, "model.loss": "DPO", "data.train": data, "data.val_fraction": 0.4}
    options |= {"model.processor_kwargs": {"do_image_splitting": False}}
    result = run(tmp_path, options | {"trainer.max_steps": 2, "report.prompts": 2, "report.max_new_tokens": 4})
    assert result.error is None, result.error
    report = json.loads((result.folder / "report.json").read_text())
    assert report["problems"] == []
    assert (result.folder / "report.html").read_text().count('<img src="data:image/jpeg;base64,') == 2
    served = transformers.AutoProcessor.from_pretrained(result.folder / "model")
    assert served.image_processor.do_image_splitting is False
    assert transformers.AutoModelForImageTextToText.from_pretrained(result.folder / "model")

    common = ["--model.policy", result.folder / "model", "--data.train", data]
    assert run_arguments(tmp_path, ["inspect", *common]).printed.count("<global-img>")
    output = tmp_path / "elsewhere" / "replies.jsonl"
    sampled = run_arguments(tmp_path, ["sample", *common, "--output", output, "--max_new_tokens", "3"])
    assert sampled.error is None, sampled.error
    lines = output.read_text().splitlines()
    assert len({json.dumps(json.loads(line)["prompt"]) for line in lines}) == 16
