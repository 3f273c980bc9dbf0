"""Several paired losses as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_align._core.errors import UserError
from lit_align.losses._base import PairedLoss, Scores


class WeightedSum(PairedLoss):
    """A weighted sum of paired losses, as in Mixed Preference Optimization (Wang et al., arXiv 2411.10442)."""

    def __init__(
        self, losses: Sequence[PairedLoss], weights: Sequence[float] | None = None, *, sft_weight: float = 0.0
    ) -> None:
        """
        Args:
            losses: Each has its own `beta`. The first one's reward is logged and predicted.
            weights: One for each loss. By default all are 1.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
        """
        if not isinstance(losses, Sequence) or not losses or not all(isinstance(loss, PairedLoss) for loss in losses):
            raise UserError(
                f"{type(self).__name__}: losses must be a list of paired losses, but is {losses!r}. "
                "For SFT set sft_weight, and for BCO use BCOPair."
            )
        weights = [1.0] * len(losses) if weights is None else weights
        if not isinstance(weights, Sequence) or len(weights) != len(losses) or not any(weights):
            raise UserError(f"{type(self).__name__}: weights must be {len(losses)} numbers, one a loss and not all 0.")
        super().__init__(losses[0].beta, sft_weight=sft_weight)
        self.losses = tuple(losses)
        self.parts = nn.ModuleList(losses)  # so that a part's parameters are trained and saved
        self.weights = [self._number("weights", weight) for weight in weights]
        vars(self)["needs_reference"] = any(loss.needs_reference for loss in losses)

    def reward(self, scores: Scores) -> Tensor:
        return self.losses[0].reward(scores)

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        # The module adds the SFT term of the sum alone, so those of its parts are added here.
        values = (loss(chosen, rejected) - loss.sft_weight * chosen.logp / chosen.length for loss in self.losses)
        return torch.stack([weight * value for weight, value in zip(self.weights, values, strict=True)]).sum(0)
