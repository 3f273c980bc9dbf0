"""LongRoPE, with each row rotated as it would be alone.

Such a model switches to other frequencies for a whole batch once any position in it is past a limit. A short row's
log-probs would then depend on the rows beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_align._core.batch import Request
from lit_align._scoring.stand_ins import replaced


def long_rows(model: nn.Module, requests: Sequence[Request]) -> list[bool]:
    """Which of these rows are past the switch. None is, in a model without one."""
    switch = _switch(model)
    return [switch is not None and len(prompt) + len(reply.ids) > switch for prompt, reply in requests]


@contextmanager
def by_row(model: nn.Module, is_long: Callable[[], Tensor]) -> Iterator[None]:
    """`is_long()` says which tokens get the long frequencies. It broadcasts to (rows, tokens)."""
    with ExitStack() as stack:
        if (switch := _switch(model)) is not None:
            for name, module in model.named_modules():
                if getattr(module, "rope_type", None) == "longrope":
                    rotary = partial(_both, module.forward, switch, is_long())
                    stack.enter_context(replaced(module, "forward", rotary, role=name))
        yield


def _switch(model: Any) -> int | None:
    config = model.config.get_text_config() if hasattr(model, "generation_config") else None
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _both(forward: Callable, switch: int, is_long: Tensor, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    """The cosines and sines of both kinds. The largest position decides which kind the model gives."""
    long = forward(x, torch.cat([position_ids, torch.full_like(position_ids[:, :1], switch)], 1))
    short = forward(x, position_ids.clamp(max=switch - 1))
    return tuple(torch.where(is_long.to(a.device)[..., None], a[:, :-1], b) for a, b in zip(long, short, strict=True))
