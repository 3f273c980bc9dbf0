"""Losses over single replies with a thumbs-up or a thumbs-down."""

from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_align._core.errors import UserError
from lit_align.losses._base import Scores, UnpairedLoss


def _sigmoid_loss(reward: Tensor, desirable: Tensor, desirable_weight: float, undesirable_weight: float) -> Tensor:
    return torch.where(desirable, desirable_weight * (-reward).sigmoid(), undesirable_weight * reward.sigmoid())


class KTO(UnpairedLoss):
    """Kahneman-Tversky Optimization (Ethayarajh et al., arXiv 2402.01306)."""

    def __init__(
        self,
        beta: float = 0.1,
        *,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        kl_from: Literal["batch", "previous_step"] = "batch",
        kl_estimate: Literal["full", "adaptive"] = "adaptive",
        sft_weight: float = 0.0,
    ) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            desirable_weight: The weight of a desirable reply's loss. Balanced batches need none.
            undesirable_weight: The weight of an undesirable reply's loss.
            kl_from: Estimate the KL term on this micro-step, or on the whole previous optimizer step.
            kl_estimate: "adaptive" scores only a few mismatched replies while the estimate lies far below its clamp.
            sft_weight: The weight of a desirable reply's negative log-likelihood per token.
        """
        super().__init__(beta, kl_from=kl_from, sft_weight=sft_weight)
        if kl_estimate not in ("full", "adaptive"):
            raise UserError(f"KTO: kl_estimate must be 'full' or 'adaptive', but is {kl_estimate!r}.")
        self.kl_estimate = kl_estimate
        self.desirable_weight = self._number("desirable_weight", desirable_weight)
        self.undesirable_weight = self._number("undesirable_weight", undesirable_weight)

    def forward(self, scores: Scores, desirable: Tensor, kl: Tensor) -> Tensor:
        gain = self.beta * (scores.log_ratio - kl)
        return _sigmoid_loss(gain, desirable, self.desirable_weight, self.undesirable_weight)


class APOZeroUnpaired(UnpairedLoss):
    """APO-zero on single replies (D'Oosterlinck et al., arXiv 2408.06266): KTO without the KL term and its cost."""

    needs_kl: ClassVar[bool] = False

    def __init__(
        self,
        beta: float = 0.1,
        *,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        sft_weight: float = 0.0,
    ) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            desirable_weight: The weight of a desirable reply's loss. Balanced batches need none.
            undesirable_weight: The weight of an undesirable reply's loss.
            sft_weight: The weight of a desirable reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.desirable_weight = self._number("desirable_weight", desirable_weight)
        self.undesirable_weight = self._number("undesirable_weight", undesirable_weight)

    def forward(self, scores: Scores, desirable: Tensor, kl: Tensor) -> Tensor:
        return _sigmoid_loss(self.reward(scores), desirable, self.desirable_weight, self.undesirable_weight)


class BCO(UnpairedLoss):
    """Binary Classifier Optimization (Jung et al., arXiv 2404.04656), with rewards shifted by their running mean."""

    needs_kl: ClassVar[bool] = False
    needs_mean: ClassVar[bool] = True

    def forward(self, scores: Scores, desirable: Tensor, kl: Tensor) -> Tensor:
        gain = self.beta * (scores.log_ratio - kl)
        return -logsigmoid(torch.where(desirable, gain, -gain))


class SFT(UnpairedLoss):
    """Supervised fine-tuning: the mean negative log-likelihood per token of each desirable or unlabelled reply."""

    needs_reference: ClassVar[bool] = False
    needs_kl: ClassVar[bool] = False
    is_supervised: ClassVar[bool] = True

    def __init__(self) -> None:
        super().__init__(beta=1.0)

    def reward(self, scores: Scores) -> Tensor:
        return scores.logp / scores.length

    def forward(self, scores: Scores, desirable: Tensor, kl: Tensor) -> Tensor:
        return -self.reward(scores) * desirable
