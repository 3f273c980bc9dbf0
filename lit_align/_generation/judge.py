"""Score replies with a function, or with a Hugging Face sequence classifier or reward model."""

import copy
import json
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lit_align._chat.control_tokens import GUARD, ControlTokens, with_guards_restored
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of, hash_of_user_code
from lit_align._core.packing import pack_padded
from lit_align._core.user_code import imported
from lit_align._models.fingerprint import fingerprint

BATCH_TOKENS = 4096

Prompt = str | list[dict[str, Any]]
JudgeFunction = Callable[..., Any]  # f(prompts, replies) -> scores


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return _turn_text(prompt[0])
    return "\n\n".join(f"{turn['role']}: {_turn_text(turn)}" for turn in prompt)


def _turn_text(turn: dict[str, Any]) -> str:
    functions = [call["function"] for call in turn.get("tool_calls") or ()]
    calls = [f"calls {each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    return "\n".join(filter(None, [turn.get("content"), *calls]))


def judge_name(source: str | JudgeFunction) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def _names_a_model(source: str) -> bool:
    return os.path.exists(source) or not re.fullmatch(r"\w+([.:]\w+)+", source)


def judge_identity(source: str, label: str | None) -> str:
    """Return a hash of a judge model's files, or of the user's code if the judge is a function."""
    if _names_a_model(source):
        return hash_of([fingerprint(source, {}), label])
    imported(source, "The judge")
    return hash_of([source, hash_of_user_code()])


class Judge:
    """What scores replies, higher being better: a function, its import path, or a model's name or folder."""

    def __init__(self, source: str | JudgeFunction, label: str | None, device: torch.device) -> None:
        self.name, self.label = judge_name(source), None
        self._function: JudgeFunction
        if isinstance(source, str) and _names_a_model(source):
            self._function = model = _Classifier(source, label, device)
            self.label = model.label
        elif label is not None:
            raise UserError(f"The judge {self.name!r} is a function, which has no labels. Leave judge_label out.")
        else:
            self._function = imported(source, "The judge") if isinstance(source, str) else source
        if not callable(self._function):
            raise UserError(f"The judge {self.name!r} is not a function. It must be f(prompts, replies) -> scores.")

    def identity(self) -> str:
        """Return a hash of what decides the scores. A function may import more code when it is first called."""
        return self._of_model or judge_identity(self.name, None)

    @cached_property
    def _of_model(self) -> str | None:
        return judge_identity(self.name, self.label) if isinstance(self._function, _Classifier) else None

    def scores(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> np.ndarray:
        given = self._ask(prompts, replies)
        try:
            scores = np.array([float(score) for score in given])
        except (TypeError, ValueError) as error:
            cause = visible(error)
            raise UserError(f"The judge {self.name!r} must return one number for each reply: {cause}.") from error
        if len(scores) != len(replies):
            raise UserError(f"The judge {self.name!r} returned {len(scores)} scores for {len(replies)} replies.")
        if not np.isfinite(scores).all():
            raise UserError(f"The judge {self.name!r} gives scores that are not finite.")
        return scores

    def _ask(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> Any:
        """Return what the judge gives. Its error may quote a prompt, so control characters in it are spelled out."""
        try:
            given = self._function(copy.deepcopy(list(prompts)), list(replies))
            return list(given) if isinstance(given, Iterator) else given
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = visible(f"{frame.filename}:{frame.lineno} with {type(error).__name__}: {error}")
            raise UserError(f"The judge {self.name!r} failed at {cause}") from None


class _Classifier:
    """A reward model or classifier, as a judge's function.

    A model with one output gives that output. A classifier gives the log-probability of `label`, or of its last.
    """

    def __init__(self, source: str, label: str | None, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source, truncation_side="left")  # keep the reply
            model, loading = AutoModelForSequenceClassification.from_pretrained(source, output_loading_info=True)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the judge {source!r}: {str(error).splitlines()[0]}") from error
        if loading["missing_keys"]:
            raise UserError(
                f"The judge {source!r} has no trained classification head, so its scores would be random. "
                "Name a sequence classifier or a reward model."
            )
        self.model = model.to(device).eval()
        self.controls = ControlTokens(self.tokenizer)
        labels = [name for _, name in sorted(model.config.id2label.items())]
        if label is not None and label not in labels:
            raise UserError(f"The judge {source!r} has no label {label!r}. Set judge_label to one of {labels}.")
        self.column = len(labels) - 1 if label is None else labels.index(label)
        self.label = labels[self.column] if len(labels) > 1 else None
        self.max_length = min(self.tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 4096))

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[float]:
        texts = [self._encode(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        sizes, scores = [len(text["input_ids"]) for text in texts], np.zeros(len(texts))
        pad = self.model.config.get_text_config().pad_token_id
        pads = pad is not None and pad == self.tokenizer.pad_token_id  # many reward models cannot find a padded end

        for batch in pack_padded(sizes, BATCH_TOKENS if pads else 0):
            inputs = self.tokenizer.pad(
                [texts[i] for i in batch], padding=pads, padding_side="right", return_tensors="pt"
            )
            logits = self.model(**inputs.to(self.model.device)).logits.float().cpu()
            scores[batch] = (logits if self.label is None else logits.log_softmax(-1))[:, self.column].tolist()
        return scores.tolist()

    def _encode(self, prompt: Prompt, reply: str) -> Any:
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
