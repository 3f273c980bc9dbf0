"""What every loss takes and declares."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, Literal, TypeVar, cast

from torch import Tensor, nn

from lit_align._core.errors import UserError

_ARGUMENTS = "_init_arguments"
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def _recording(constructor: _Constructor) -> _Constructor:
    """Return a constructor that notes its arguments by name, so that a checkpoint can make the loss again."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def record(loss: Any, *args: Any, **kwargs: Any) -> None:
        constructor(loss, *args, **kwargs)
        call = signature.bind(loss, *args, **kwargs)
        call.apply_defaults()
        of_parent = list(vars(loss).get(_ARGUMENTS, {}).items())
        arguments: dict[str, Any] = {}
        for name, value in list(call.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:  # these went to the parent, which knows their names
                arguments.update(of_parent[: len(value)])
            elif kind is inspect.Parameter.VAR_KEYWORD:
                arguments.update(value)
            else:
                arguments[name] = value
        vars(loss)[_ARGUMENTS] = arguments

    return cast(_Constructor, record)


@dataclass(frozen=True)
class Scores:
    """The log-probabilities and lengths of some completions, one value each.

    Attributes:
        logp: The policy's log-probability, summed over the scored tokens.
        ref_logp: The reference's. Zeros for a loss that needs no reference.
        length: The number of scored tokens.
        extra: The rows' `data.extra_columns` by name, each in fp32.
    """

    logp: Tensor
    ref_logp: Tensor
    length: Tensor
    extra: dict[str, Tensor] = field(default_factory=dict)

    @property
    def log_ratio(self) -> Tensor:
        return self.logp - self.ref_logp


class Loss(nn.Module, ABC):
    """The base of all losses. To write one, subclass `PairedLoss` or `UnpairedLoss`."""

    needs_reference: ClassVar[bool] = True
    needs_kl: ClassVar[bool] = False
    needs_mean: ClassVar[bool] = False
    is_supervised: ClassVar[bool] = False  # it learns from desirable replies alone, so that a row needs no label

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(vars(cls)["__init__"])  # type: ignore[method-assign]

    @_recording
    def __init__(self, beta: float = 0.1, *, sft_weight: float = 0.0) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token, which the module adds.
        """
        super().__init__()
        self.beta = self._number("beta", beta, allow_zero=False)
        self.sft_weight = self._number("sft_weight", sft_weight)

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """One loss per example, without the `sft_weight` term."""

    def reward(self, scores: Scores) -> Tensor:
        """The implicit reward of each completion, as it is logged and predicted."""
        return self.beta * scores.log_ratio

    def extra_repr(self) -> str:
        settings = {name: vars(self).get(name) for name in arguments_of(self)}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if isinstance(value, Real | str))

    def _number(self, name: str, value: float, *, allow_zero: bool = True, below: float = math.inf) -> float:
        """`value` as a plain float, if it lies between 0 and `below`."""
        if isinstance(value, Real) and 0 <= value < below and (allow_zero or value != 0):
            return float(value)
        bounds = ("of 0 or more" if allow_zero else "above 0") + (f" and below {below}" if below < math.inf else "")
        raise UserError(f"{type(self).__name__}: {name} must be a finite number {bounds}, but is {value!r}.")


def arguments_of(loss: Loss) -> dict[str, Any]:
    """The arguments that make this loss again. An attribute of the same name holds an argument's present value."""
    return {name: vars(loss).get(name, given) for name, given in vars(loss)[_ARGUMENTS].items()}


class PairedLoss(Loss):
    """A loss over a chosen and a rejected reply to the same prompt."""

    @abstractmethod
    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        """One loss per pair."""


class UnpairedLoss(Loss):
    """A loss over single replies, each desirable or not."""

    needs_kl: ClassVar[bool] = True

    def __init__(
        self, beta: float = 0.1, *, kl_from: Literal["batch", "previous_step"] = "batch", sft_weight: float = 0.0
    ) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            kl_from: Whether `kl` includes this micro-step, or is the value after the previous optimizer step.
            sft_weight: The weight of a desirable reply's negative log-likelihood per token, which the module adds.
        """
        super().__init__(beta, sft_weight=sft_weight)
        if kl_from not in ("batch", "previous_step"):
            raise UserError(f"{type(self).__name__}: kl_from must be 'batch' or 'previous_step', but is {kl_from!r}.")
        self.kl_from = kl_from

    @abstractmethod
    def forward(self, scores: Scores, desirable: Tensor, kl: Tensor) -> Tensor:
        """One loss per reply.

        Args:
            scores: Of the replies.
            desirable: One bool per reply.
            kl: A 0-dim tensor without gradient, equal on all ranks. With `needs_kl`, the clamped mean log-ratio of
                mismatched pairs. With `needs_mean`, the mean log-ratio of all rows trained on so far.
        """
