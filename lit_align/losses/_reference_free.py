"""Losses over pairs that need no reference model."""

from typing import ClassVar

import torch
from torch import Tensor

from lit_align.losses._base import PairedLoss, Scores
from lit_align.losses._paired import logistic


class SimPO(PairedLoss):
    """Simple Preference Optimization (Meng et al., arXiv 2405.14734)."""

    needs_reference: ClassVar[bool] = False

    def __init__(
        self, beta: float = 2.0, *, gamma: float = 0.5, label_smoothing: float = 0.0, sft_weight: float = 0.0
    ) -> None:
        """
        Args:
            beta: The scale of the reward, which is the log-probability per token.
            gamma: The margin that the chosen reply's reward should win by.
            label_smoothing: The share of labels assumed wrong, below 0.5.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.gamma = self._number("gamma", gamma)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, below=0.5)

    def reward(self, scores: Scores) -> Tensor:
        return self.beta * scores.logp / scores.length

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return logistic(self.reward(chosen) - self.reward(rejected) - self.gamma, self.label_smoothing)


class ORPO(PairedLoss):
    """Odds Ratio Preference Optimization (Hong et al., arXiv 2403.07691), with its likelihood term."""

    needs_reference: ClassVar[bool] = False

    def __init__(self, beta: float = 0.1, *, sft_weight: float = 0.0) -> None:
        """
        Args:
            beta: The weight of the odds-ratio term, the paper's lambda.
            sft_weight: Added to the weight of 1 that ORPO gives the chosen reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)

    def reward(self, scores: Scores) -> Tensor:
        return self.beta * scores.logp / scores.length

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return self.beta * logistic(_log_odds(chosen) - _log_odds(rejected)) - chosen.logp / chosen.length


def _log_odds(scores: Scores) -> Tensor:
    # A reply learned by heart has a log-probability that rounds to 0, and so infinite odds.
    logp = (scores.logp / scores.length).clamp(max=-torch.finfo(torch.float32).eps)
    return logp - (-logp.expm1()).log()


class CPO(PairedLoss):
    """Contrastive Preference Optimization (Xu et al., arXiv 2401.08417), with its likelihood term."""

    needs_reference: ClassVar[bool] = False

    def __init__(
        self, beta: float = 0.1, *, nll_weight: float = 1.0, label_smoothing: float = 0.0, sft_weight: float = 0.0
    ) -> None:
        """
        Args:
            beta: The scale of the reward, which is the log-probability.
            nll_weight: The weight of CPO's own term, the chosen reply's negative log-likelihood per token.
            label_smoothing: The share of labels assumed wrong, below 0.5.
            sft_weight: Added to `nll_weight`.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.nll_weight = self._number("nll_weight", nll_weight)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, below=0.5)

    def reward(self, scores: Scores) -> Tensor:
        return self.beta * scores.logp

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        preference = logistic(self.reward(chosen) - self.reward(rejected), self.label_smoothing)
        return preference - self.nll_weight * chosen.logp / chosen.length
