"""Choose the fastest path that proves itself on a model, and score with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_align._core.batch import Request
from lit_align._core.errors import UserError
from lit_align._core.ranks import on_all_ranks
from lit_align._scoring import layers, longrope, padded, varlen
from lit_align._scoring.attention import by_segment
from lit_align._scoring.check import Expected, coarsest_dtype, probe
from lit_align._scoring.features import Features
from lit_align._scoring.logits import Logits
from lit_align._scoring.packed import Parts, Pass
from lit_align._scoring.plan import PassResult, Plan


class ScoredCall(NamedTuple):
    """The summed log-probs of one call, in the order of its requests."""

    main: Tensor
    detached: Tensor
    router_loss: Tensor | None  # of a mixture of experts, times its coefficient
    by_token: list[Tensor]  # before the sums, for both kinds of request


@dataclass(frozen=True)
class Scorer:
    """One way to compute log-probs: padded or packed, and with which head and attention."""

    device: torch.device
    packed: bool = False
    chunked: bool = False
    varlen: bool = False  # CUDA's kernels: variable-length attention, and fused norms
    logits: Logits = field(default_factory=Logits)  # what the chunked head has to compute
    dtype: torch.dtype = torch.float32  # the least precise type that the model computed in when this was chosen
    warning: str | None = None  # why a faster path stepped aside
    features: Features | None = None  # of images. By default the scored model's own tower runs at each call
    parts: WeakKeyDictionary[nn.Module, Parts] = field(default_factory=WeakKeyDictionary, compare=False)  # found once

    def __str__(self) -> str:
        if not self.packed:
            return "padded, chunked head" if self.chunked else "padded"
        attention = "variable-length attention" if self.varlen else "SDPA per segment"
        return f"packed, {attention}, {'chunked' if self.chunked else 'plain'} head"

    def suits(self, model: nn.Module) -> bool:
        """Return whether the model still runs on the device and in the precision that this was chosen for."""
        device = next(model.parameters()).device
        return (device, coarsest_dtype(model, device)) == (torch.empty(0, device=self.device).device, self.dtype)

    def logps(self, model: nn.Module, requests: Sequence[Request]) -> Tensor:
        return self.score(model, requests).main

    def score(self, model: nn.Module, requests: Sequence[Request], detached: Sequence[Request] = ()) -> ScoredCall:
        """`detached` are scored without gradient, in a second call. Their prompts must be among the first ones."""
        coefficient = layers.router_coefficient(model) if torch.is_grad_enabled() else 0
        options = {"output_router_logits": True} if coefficient else {}
        first, *second = self.passes(model, requests, detached, **options)
        # Llama 4 names a coefficient, and computes no such loss.
        router_loss = coefficient * first.aux_loss.float() if coefficient and torch.is_tensor(first.aux_loss) else None
        main = first.logps
        if not second:
            return ScoredCall(main, main.new_zeros(0), router_loss, first.by_token)
        return ScoredCall(main, second[0].logps, router_loss, first.by_token + second[0].by_token)

    def passes(
        self, model: nn.Module, requests: Sequence[Request], detached: Sequence[Request], **options: Any
    ) -> list[PassResult]:
        """The results of the forward calls that `score` makes. `options` go to the first."""
        head = self.logits if self.chunked else None
        features = None
        if any(prompt.images for prompt, _ in requests):
            if not self.packed:
                raise UserError(f"Images need the packed path. {self.warning}")
            features = self.features or Features(lambda: model, self.device)
        if not self.packed:
            first = padded.score(model, requests, self.device, head, **options)
            with torch.no_grad():
                return [first, padded.score(model, detached, self.device, head)] if detached else [first]
        attend = varlen.in_one_call if self.varlen else by_segment
        both = [*requests, *detached]
        long = longrope.long_rows(model, both)
        plan = Plan([prompt for prompt, _ in both], self.device, long)
        stream = plan.stream(
            requests, feed_trunks=True, long=long[: len(requests)], remember=bool(detached and plan.trunks)
        )
        if model not in self.parts:
            self.parts[model] = Parts(model, fused_norms=self.varlen)
        parts = self.parts[model]
        first = Pass(model, parts, stream, attend, features).run(head, **options)
        if not detached:
            return [first]
        later = plan.stream(detached, feed_trunks=False, long=long[len(requests) :])
        with torch.no_grad():
            return [first, Pass(model, parts, later, attend, features).run(head)]

    def agree(self, model: nn.Module, got: Tensor, expected: Tensor) -> bool:
        """Whether rounding alone can explain the difference between two sets of summed log-probs."""
        tolerance = 1e-4 if coarsest_dtype(model, self.device) == torch.float32 else 0.03
        return bool((got - expected).norm() <= tolerance * (1 + expected.norm()))

    @staticmethod
    @torch.no_grad()
    def choose(model: Any, device: torch.device | None = None, world_size: int = 1) -> "Scorer":
        """All ranks call this together, make the same forward calls, and get the same answer."""
        device = device or next(model.parameters()).device
        plain, reason = Scorer(device, dtype=coarsest_dtype(model, device)), layers.unpackable(model)
        if not hasattr(model, "generation_config"):
            return replace(plain, warning=_slower(reason))
        with torch.compiler.set_stance("force_eager"):
            expected = Expected.of(model, device)
            if not on_all_ranks(bool(expected.logps.isfinite().all()), device, world_size):
                return plain  # not a path's fault: the first step will name the rows
            logits = Logits.of(model, device)
        base = replace(plain, chunked=logits is not None, logits=logits or Logits())
        portable = replace(base, packed=True)
        if reason := reason or _fault(portable, model, expected, world_size):
            sound = base.chunked and not _fault(base, model, expected, world_size)
            return replace(base if sound else plain, warning=_slower(reason))
        dtype = _kernel_dtype(model, device)
        if dtype is None:
            return portable
        fastest = replace(portable, varlen=True, parts=WeakKeyDictionary())
        reason = varlen.disagreement(device, dtype, with_sinks=any(hasattr(part, "sinks") for part in model.modules()))
        if on_all_ranks(reason is None, device, world_size):
            reason = _fault(fastest, model, expected, world_size)
            if reason is None:
                return fastest
        return replace(portable, warning=f"Variable-length attention is off: {reason or 'it failed on another rank'}.")


def _slower(reason: str | None) -> str:
    return f"Scoring on the padded path, which is slower: {reason}."


def _fault(scorer: Scorer, model: Any, expected: Expected, world_size: int) -> str | None:
    """Why a path cannot be trusted on this model, if so."""
    requests = probe(model)
    main, detached = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    reason = None
    try:
        # With the plain head first, since whole logits show far smaller faults than their sums do.
        with torch.compiler.set_stance("force_eager"):
            logits = torch.cat([part.logits for part in replace(scorer, chunked=False).passes(model, main, detached)])
        logps = torch.cat(scorer.score(model, main, detached)[:2])
        if not (expected.matches(logits) and scorer.agree(model, logps, expected.logps)):
            reason = "packed log-probs differ from padded ones on this model"
    except UserError as error:
        reason = str(error)[0].lower() + str(error)[1:].rstrip(".")
    except Exception as error:  # an architecture we have never seen can fail in any way
        reason = f"packing raised {type(error).__name__}: {error}"
    return None if on_all_ranks(reason is None, scorer.device, world_size) else reason or "it failed on another rank"


def _kernel_dtype(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """The half precision that attention runs in on CUDA, if it does."""
    if device.type != "cuda":
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else next(model.parameters()).dtype
    return dtype if dtype in (torch.float16, torch.bfloat16) else None
