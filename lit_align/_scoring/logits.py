"""How a model makes logits of its last hidden states, so that the chunked head can do it in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_align._core.patching import patched
from lit_align._scoring.head import target_logps
from lit_align._scoring.stand_ins import replaced

_CAP = "final_logit_softcapping"


@dataclass(frozen=True)
class Logits:
    """A linear head, then a factor, then the config's soft cap if the model applies it."""

    scale: float = 1.0
    capped: bool = True

    @contextmanager
    def as_logps(self, model: Any, select: Callable[[Tensor], Tensor], targets: Tensor) -> Iterator[None]:
        """The model's `logits` become the targets' log-probs, as (1, targets, 1). `select` picks their hidden states.

        They leave through the model's output, since that is where sharding hooks into backward.
        """
        config = model.config.get_text_config()
        softcap = getattr(config, _CAP, None) if self.capped else None

        def logps(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            hidden = select(hidden).to(weight.device)
            if self.scale != 1:
                hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
            return target_logps(hidden, weight, bias, targets.to(weight.device), softcap)[None, :, None] / self.scale

        with _product_replaced(model, logps), patched(config, _CAP, None):
            yield

    @staticmethod
    def of(model: Any, device: torch.device) -> "Logits | None":
        """Found by sending known numbers out of the head. None where anything else happens to them."""
        if not hasattr(model, "generation_config") or not _is_one_product(model.get_output_embeddings()):
            return None
        config = model.config.get_text_config()
        marker = torch.linspace(-99.9, -0.1, 7, device=device, dtype=torch.float32)[None, :, None]

        def returned() -> Tensor:
            with _product_replaced(model, lambda *_, **__: marker.clone()):
                return model(input_ids=torch.full((1, 7), 3, device=device), use_cache=False).logits

        def equal(got: Tensor, want: Tensor) -> bool:
            return (got.dtype, got.shape) == (want.dtype, want.shape) and torch.allclose(got, want, rtol=1e-6, atol=0)

        try:
            with patched(config, _CAP, None):
                uncapped = returned()
            softcap = getattr(config, _CAP, None)
            whole = returned() if softcap else uncapped
        except (RuntimeError, IndexError, TypeError):  # it indexes the logits by token, or cannot do without its cap
            return None
        scale = (uncapped.flatten()[0].double() / marker.flatten()[0]).item()
        if scale == 0 or not equal(uncapped, marker * scale):
            return None
        if equal(whole, uncapped):
            return Logits(scale, capped=False)
        return Logits(scale) if softcap and equal(whole, torch.tanh(uncapped / softcap) * softcap) else None


def _is_one_product(head: nn.Module | None) -> bool:
    """Whether a head is one call of `F.linear`, as are peft's trained copy of one and its trained token rows."""
    if type(head).__name__ in ("ModulesToSaveWrapper", "TrainableTokensWrapper"):
        head = head.original_module  # type: ignore[union-attr, assignment]
    return type(head) is nn.Linear


@contextmanager
def _product_replaced(model: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    """`function(hidden, weight, bias)` stands in for the head's product. The head is still called, with its hooks."""
    head = model.get_output_embeddings()
    own = head.forward

    def forward(hidden: Tensor) -> Tensor:
        if type(head) is nn.Linear:
            return function(hidden, head.weight, head.bias)
        with patched(F, "linear", lambda input, weight, bias=None: function(input, weight, bias)):
            return own(hidden)

    with replaced(head, "forward", forward, role="head"):
        yield


def pick(logits: Tensor, targets: Tensor) -> Tensor:
    """The plain way to the targets' log-probs."""
    return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
