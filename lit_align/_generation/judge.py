"""Scores replies with a function, a classifier or reward model, or a language model with a rubric."""

import asyncio
import copy
import inspect
import os
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of, hash_of_user_code
from lit_align._core.images import keys_in, with_parts
from lit_align._core.secrets import without_secrets
from lit_align._core.user_code import imported
from lit_align._generation.classifier import Classifier
from lit_align._generation.prompt_text import PromptText
from lit_align._generation.rubric import RubricJudge
from lit_align._models.fingerprint import fingerprint

JudgeFunction = Callable[..., Any]  # f(prompts, replies) -> scores, perhaps with `rows` too
Rows = Callable[[], Sequence[dict[str, Any]]]  # gives each prompt's source row, if the judge wants them


@dataclass(frozen=True)
class JudgeSettings:
    """What names a judge."""

    source: str | JudgeFunction
    label: str | None = None
    model: str | None = None
    rubric: str | None = None

    @staticmethod
    def of(given: Any) -> "JudgeSettings | None":
        """Return what an object's `judge`, `judge_label`, `judge_model` and `judge_rubric` say, if they name one."""
        details = {name: getattr(given, f"judge_{name}") for name in ("label", "model", "rubric")}
        if not given.judge:
            if set_alone := [name for name, value in details.items() if value]:
                raise UserError(f"judge_{set_alone[0]} is set, and judge is not. Name the judge.")
            return None
        return JudgeSettings(given.judge, **details)

    def __post_init__(self) -> None:
        if self.kind == "endpoint" and not (self.model and self.rubric):
            raise UserError("A judge behind an address needs judge_model, its name there, and judge_rubric.")
        if self.kind != "endpoint" and (self.model or self.rubric):
            raise UserError("judge_model and judge_rubric are for a judge behind an address, as in http://HOST/v1.")
        if self.kind != "model" and self.label is not None:
            raise UserError(f"The judge {self.name!r} has no labels. Leave judge_label out.")

    @property
    def kind(self) -> str:
        if not isinstance(self.source, str):
            return "function"
        if self.source.startswith(("http://", "https://")):
            return "endpoint"
        return "model" if os.path.exists(self.source) or not re.fullmatch(r"\w+([.:]\w+)+", self.source) else "function"

    @property
    def name(self) -> str:
        if isinstance(self.source, str):
            return without_secrets(self.source)
        return getattr(self.source, "__name__", type(self.source).__name__)

    def identity(self) -> str:
        """Return a hash of what decides the scores. A function may import more code when it is first called."""
        if self.kind != "function":
            return self._lasting_identity
        if isinstance(self.source, str):
            imported(self.source, "The judge")
        return hash_of([self.name, hash_of_user_code()])

    @cached_property
    def _lasting_identity(self) -> str:
        what = fingerprint(self.source, {}) if self.kind == "model" else self.name
        return hash_of([what, self.label, self.model, self.rubric])


class Judge:
    """What scores replies. Higher is better."""

    def __init__(self, settings: JudgeSettings, device: torch.device) -> None:
        self.settings = settings
        self.label: str | None = None
        source = settings.source
        self._function: JudgeFunction
        if settings.kind == "endpoint":
            self._function = RubricJudge(str(source), str(settings.model), str(settings.rubric))
        elif settings.kind == "model":
            self._function = model = Classifier(str(source), settings.label, device)
            self.label = model.label
        else:
            self._function = imported(source, "The judge") if isinstance(source, str) else source
        if not callable(self._function):
            raise UserError(f"The judge {settings.name!r} is not a function. It must be f(prompts, replies) -> scores.")

    def scores(self, prompts: Sequence[PromptText], replies: Sequence[str], rows: Rows) -> np.ndarray:
        """Return each reply's score, or NaN where the judge gave none."""
        name, answer = self.settings.name, self._ask(prompts, replies, rows)
        try:
            given = [None if score is None else float(score) for score in answer]
        except (TypeError, ValueError) as error:
            raise UserError(f"The judge {name!r} must return one number for each reply: {visible(error)}.") from error
        if len(given) != len(replies):
            raise UserError(f"The judge {name!r} returned {len(given)} scores for {len(replies)} replies.")
        if not all(score is None or np.isfinite(score) for score in given):
            raise UserError(f"The judge {name!r} gives scores that are not finite. Return None to leave a reply out.")
        return np.array(given, float)

    def _ask(self, prompts: Sequence[PromptText], replies: Sequence[str], rows: Rows) -> Any:
        """Return what the judge gives. Its error may quote a prompt, so control characters in it are spelled out."""
        more = {"rows": copy.deepcopy(list(rows()))} if self._names_rows() else {}
        if self.settings.kind == "function":
            prompts = [with_parts(prompt, inline=False) for prompt in prompts]
        elif self.settings.kind == "model" and any(map(keys_in, prompts)):
            raise UserError(
                f"The judge {self.settings.name!r} cannot see images. Name a function, or a server's address."
            )
        try:
            given = self._function(copy.deepcopy(list(prompts)), list(replies), **more)
            if inspect.isawaitable(given):
                with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
                    given = thread.submit(asyncio.run, _awaited(given)).result()
            return list(given) if isinstance(given, Iterator) else given
        except (MemoryError, torch.OutOfMemoryError, UserError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = visible(f"{frame.filename}:{frame.lineno} with {type(error).__name__}: {error}")
            raise UserError(f"The judge {self.settings.name!r} failed at {cause}") from None

    def _names_rows(self) -> bool:
        with suppress(ValueError):  # a built-in function may have no signature
            return "rows" in inspect.signature(self._function).parameters
        return False


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer
