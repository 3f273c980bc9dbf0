"""Runs the reference: a frozen copy, or the policy with its adapter switched."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._core.batch import Completion, Prompt, Request
from lit_align._core.errors import UserError
from lit_align._core.patching import all_patched
from lit_align._models import lora
from lit_align._scoring import Scorer

# A rank with nothing to score scores this and drops the result: every rank must make the same calls.
FILLER: Request = Prompt(np.array([3, 3])), Completion(np.array([3]), np.array([True]))


class FrozenModel:
    """A frozen model, or the policy with its adapter switched. `model` is None once the cache has replaced it."""

    def __init__(
        self, model: nn.Module | None, *, inside_policy: bool, sharded: bool = False, budget: int | None = None
    ) -> None:
        self.model, self.inside_policy, self.sharded = model, inside_policy, sharded
        self.budget = budget  # tokens in one pass, where a batch asks for more than the policy trains on
        self._modules: list[nn.Module] = []  # found at the first use: walking a large model takes as long as a pass
        self._adapted: list[nn.Module] = []

    @contextmanager
    def active(self) -> Iterator[nn.Module]:
        if self.model is None:
            raise UserError(
                "These rows are not in the reference cache, and model.cache_reference has freed the reference. "
                "Give all data to the Trainer's PreferenceDataModule, or turn the cache off."
            )
        if not self._modules:
            self._modules = list(self.model.modules())
            self._adapted = lora.switchable(self.model) if self.inside_policy else []
        with ExitStack() as stack:
            stack.enter_context(all_patched(self._modules, "training", False))
            if self.inside_policy:
                stack.enter_context(lora.as_reference(self.model, self._adapted))
            yield self.model

    @torch.no_grad()
    def logps(self, scorer: Scorer, requests: Sequence[Request]) -> list[Tensor]:
        """Return the log-probs of each request's scored tokens."""
        later = _past_the_budget(requests, self.budget) if self.budget else []
        first = [at for at in range(len(requests)) if at not in later]
        main = [requests[at] for at in first] or [FILLER]
        second = [requests[at] for at in later] or ([(main[0][0], FILLER[1])] if self.budget and self.sharded else [])
        with self.active() as model:
            by_token = scorer.score(model, main, second).by_token
        found = dict(zip(first, by_token, strict=False)) | dict(zip(later, by_token[len(main) :], strict=False))
        return [found[at] for at in range(len(requests))]


def _past_the_budget(requests: Sequence[Request], budget: int) -> list[int]:
    """The requests that go into a second pass, on the prompts of the first. A batch's KL partners are those."""
    later, prompts, tokens = [], set(), 0
    for at, (prompt, reply) in enumerate(requests):
        known = prompt.key in prompts
        prompts.add(prompt.key)
        tokens += len(reply.ids) + (0 if known else len(prompt))
        if known and tokens > budget:
            later.append(at)
    return later
