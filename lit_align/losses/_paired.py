"""Losses over pairs that compare the policy with a reference."""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_align._core.errors import UserError
from lit_align.losses._base import PairedLoss, Scores


def logistic(margin: Tensor, flipped: float = 0.0) -> Tensor:
    """The cross-entropy of sigmoid(margin) with a label that gives the rejected reply the share `flipped`."""
    return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)


class DPO(PairedLoss):
    """Direct Preference Optimization (Rafailov et al., arXiv 2305.18290)."""

    def __init__(
        self, beta: float = 0.1, *, label_smoothing: float = 0.0, sft_weight: float = 0.0, per_token: bool = False
    ) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            label_smoothing: The share of labels assumed wrong, below 0.5. Above 0 this is conservative DPO.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
            per_token: Divide each log-ratio by its reply's length, as Tulu 3 does with a `beta` of 5.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, below=0.5)
        if not isinstance(per_token, bool):
            raise UserError(f"{type(self).__name__}: per_token must be true or false, but is {per_token!r}.")
        self.per_token = per_token

    def reward(self, scores: Scores) -> Tensor:
        return super().reward(scores) / scores.length if self.per_token else super().reward(scores)

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return logistic(self.reward(chosen) - self.reward(rejected), self.label_smoothing)


class RobustDPO(PairedLoss):
    """Provably Robust DPO (Chowdhury et al., arXiv 2403.00409): unbiased when labels flip at a known rate."""

    def __init__(self, beta: float = 0.1, *, label_smoothing: float = 0.1, sft_weight: float = 0.0) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            label_smoothing: The share of labels assumed wrong, below 0.5.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, below=0.5)

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        margin, wrong = self.reward(chosen) - self.reward(rejected), self.label_smoothing
        return ((1 - wrong) * logistic(margin) - wrong * logistic(-margin)) / (1 - 2 * wrong)


class IPO(PairedLoss):
    """Identity Preference Optimization (Azar et al., arXiv 2310.12036), on log-ratios per token."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        gap = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
        return (gap - 0.5 / self.beta).square()


class Hinge(PairedLoss):
    """The hinge loss of SLiC-HF (Zhao et al., arXiv 2305.10425), on log-ratios as in RSO (arXiv 2309.06657)."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return (1 - self.reward(chosen) + self.reward(rejected)).relu()


class APOZero(PairedLoss):
    """Anchored Preference Optimization (D'Oosterlinck et al., arXiv 2408.06266): chosen up, rejected down."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return (-self.reward(chosen)).sigmoid() + self.reward(rejected).sigmoid()


class APODown(PairedLoss):
    """Anchored Preference Optimization (D'Oosterlinck et al., arXiv 2408.06266): both down, rejected further."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return self.reward(chosen).sigmoid() + (self.reward(rejected) - self.reward(chosen)).sigmoid()


class BCOPair(PairedLoss):
    """Binary Classifier Optimization on a pair, with no shift: the quality term of MPO (arXiv 2411.10442) in TRL."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        return logistic(self.reward(chosen)) + logistic(-self.reward(rejected))


class NCA(PairedLoss):
    """Noise Contrastive Alignment for pairs (Chen et al., arXiv 2402.05369)."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        good, bad = self.reward(chosen), self.reward(rejected)
        return logistic(good) + (logistic(-good) + logistic(-bad)) / 2


class SPPO(PairedLoss):
    """Self-Play Preference Optimization with hard labels (Wu et al., arXiv 2405.00675)."""

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        target = 0.5 / self.beta
        return (chosen.log_ratio - target).square() + (rejected.log_ratio + target).square()


class EXO(PairedLoss):
    """Efficient Exact Optimization for pairs (Ji et al., arXiv 2402.00856): the reverse KL to the label."""

    def __init__(self, beta: float = 0.1, *, label_smoothing: float = 1e-3, sft_weight: float = 0.0) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            label_smoothing: The label's share for the rejected reply: above 0, or the KL is infinite, and below 0.5.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, allow_zero=False, below=0.5)

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        margin = self.reward(chosen) - self.reward(rejected)
        sides = [(margin, 1 - self.label_smoothing), (-margin, self.label_smoothing)]
        right, wrong = (side.sigmoid() * (logsigmoid(side) - math.log(share)) for side, share in sides)
        return right + wrong


class DiscoPOP(PairedLoss):
    """Discovered Preference Optimization (Lu et al., arXiv 2406.08414): logistic below a margin of 0, then exp."""

    def __init__(self, beta: float = 0.1, *, tau: float = 0.05, sft_weight: float = 0.0) -> None:
        """
        Args:
            beta: The scale of the reward. Higher keeps the policy closer to the reference.
            tau: The width of the blend between the two losses. Below 1, or the loss grows exponentially.
            sft_weight: The weight of the chosen reply's negative log-likelihood per token.
        """
        super().__init__(beta, sft_weight=sft_weight)
        self.tau = self._number("tau", tau, allow_zero=False, below=1)

    def forward(self, chosen: Scores, rejected: Scores) -> Tensor:
        margin = self.reward(chosen) - self.reward(rejected)
        gate = margin / self.tau
        # sigmoid(gate) * exp(-margin) would be 0 * inf at a very negative margin, so multiply in log space.
        return (-gate).sigmoid() * logistic(margin) + (logsigmoid(gate) - margin).exp()
