"""A Hugging Face sequence classifier or reward model, as a judge."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_align._chat.control_tokens import GUARD, ControlTokens, with_guards_restored
from lit_align._core.errors import UserError
from lit_align._core.packing import pack_padded
from lit_align._generation.prompt_text import PromptText, prompt_text
from lit_align._models import load
from lit_align._models.tokenizer import load_tokenizer

BATCH_TOKENS = 4096
_GOOD = re.compile(
    r"(very)?(pos|positive)|good|better|helpful|safe|harmless|benign|acceptable|correct|polite|chosen|preferred|desirable"
    r"|(non|not)(toxic|hate|offensive)|5stars"
)


class Classifier:
    """A reward model or classifier, as a judge's function.

    A model with one output gives that output. A classifier gives the log-probability of its label that means good.
    """

    def __init__(self, source: str, label: str | None, device: torch.device) -> None:
        self.tokenizer = load_tokenizer(source)
        self.tokenizer.truncation_side = "left"  # keep the reply
        self.model = _load(source).to(device).eval()
        self.controls = ControlTokens(self.tokenizer)
        labels = [name for _, name in sorted(self.model.config.id2label.items())]
        self.label = _good_label(source, labels, label) if len(labels) > 1 or label else None
        self.column = labels.index(self.label) if self.label else 0
        self.max_length = min(self.tokenizer.model_max_length, _positions(self.model))

    def _score(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.size(1) == 1:
            return logits[:, 0]
        if self.model.config.problem_type == "multi_label_classification":  # its labels do not exclude each other
            return torch.nn.functional.logsigmoid(logits[:, self.column])
        return logits.log_softmax(-1)[:, self.column]

    @torch.no_grad()
    def __call__(self, prompts: Sequence[PromptText], replies: Sequence[str]) -> list[float]:
        texts = [self._encode(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        sizes, scores = [len(text["input_ids"]) for text in texts], np.zeros(len(texts))
        pad = self.model.config.get_text_config().pad_token_id
        pads = pad is not None and pad == self.tokenizer.pad_token_id  # many reward models cannot find a padded end

        for batch in pack_padded(sizes, BATCH_TOKENS if pads else 0):
            inputs = self.tokenizer.pad(
                [texts[i] for i in batch], padding=pads, padding_side="right", return_tensors="pt"
            )
            logits = self.model(**inputs.to(self.model.device)).logits.float().cpu()
            scores[batch] = self._score(logits).tolist()
        return scores.tolist()

    def _encode(self, prompt: PromptText, reply: str) -> Any:
        """Return the model's inputs for one reply. Control tokens in the prompt and the reply stay text."""
        if self.tokenizer.chat_template:
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            turns = [self._guarded(turn) for turn in (*asked, {"role": "assistant", "content": reply})]
            chat = self.tokenizer.apply_chat_template(turns, tokenize=False)
            return self._tokenize([with_guards_restored(chat)], add_special_tokens=False)
        texts = [prompt + reply] if isinstance(prompt, str) else [prompt_text(prompt), reply]
        return self._tokenize(self.controls.guard(texts), add_special_tokens=True)

    def _guarded(self, turn: dict[str, Any]) -> dict[str, Any]:
        guarded = self.controls.guard_turn(turn)
        if turn["role"] == "assistant" and isinstance(turn.get("content"), str):
            guarded["content"] = "".join(self.controls.split_reasoning(turn["content"]))
        return guarded

    def _tokenize(self, texts: list[str], *, add_special_tokens: bool) -> dict[str, list[int]]:
        """Return the inputs for one text or a pair, cut from the left to the model's limit."""
        options = {"truncation": True, "max_length": self.max_length, "add_special_tokens": add_special_tokens}
        if not any(GUARD in text for text in texts):
            batch = self.tokenizer(*([text] for text in texts), **options)
            return {name: ids[0] for name, ids in batch.items()}
        if not self.controls.has_backend:
            return dict(self.tokenizer.prepare_for_model(*(self.controls.tokenize(t)[0] for t in texts), **options))
        backend: Any = self.controls.guarded_backend
        backend.enable_truncation(self.max_length, direction="left")
        encoding = backend.encode(*texts, add_special_tokens=add_special_tokens)
        inputs = {
            "input_ids": encoding.ids,
            "token_type_ids": encoding.type_ids,
            "attention_mask": encoding.attention_mask,
        }
        return {name: ids for name, ids in inputs.items() if name in self.tokenizer.model_input_names}


def _load(source: str) -> Any:
    """Return a classifier, or an adapter of one on its base."""
    from peft import PeftModel, load_peft_weights
    from transformers import AutoModelForSequenceClassification as AutoModel

    name, options = load.locate(source, {})
    with load.explained("judge", source):
        if load.adapter_base(source, {}) is None:
            model, loading = AutoModel.from_pretrained(name, output_loading_info=True, **options)
            untrained = loading["missing_keys"]
        else:
            weights = load_peft_weights(name, "cpu")
            heads = [value for key, value in weights.items() if re.search(r"(score|classifier|out_proj)\.weight$", key)]
            base, options = load.locate(*load.whole_model(source, {}))
            options |= {"num_labels": len(heads[-1])} if heads else {}
            model, loading = AutoModel.from_pretrained(base, output_loading_info=True, **options)
            untrained = loading["missing_keys"] and not heads
            model = PeftModel.from_pretrained(model, name)
    if untrained:
        raise UserError(
            f"The judge {source!r} has no trained classification head, so its scores would be random. "
            "Name a sequence classifier or a reward model."
        )
    return model


def _good_label(source: str, labels: list[str], given: str | None) -> str:
    """Return the label to reward: the given one, or else one whose name plainly means good."""
    if given is not None:
        if given not in labels:
            raise UserError(f"The judge {source!r} has no label {given!r}. Set judge_label to one of {labels}.")
        return given
    good = [label for label in labels if _GOOD.fullmatch(re.sub(r"[\W_]", "", label.lower()))]
    if labels[-1] in good or len(good) == 1:
        return good[-1]
    raise UserError(
        f"It is not clear which label of the judge {source!r} means good. Set judge_label to one of {labels}."
    )


def _positions(model: Any) -> int:
    """Return the most tokens that a model takes. RoBERTa's first positions belong to its padding."""
    tables = [module for name, module in model.named_modules() if name.endswith("position_embeddings")]
    unused = [table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None]
    return getattr(model.config, "max_position_embeddings", 4096) - max(unused, default=0)
