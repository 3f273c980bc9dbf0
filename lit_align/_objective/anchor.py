"""The anchor: a term that holds the policy to its reference on each token of the log, so that the loss has an optimum.

A preference loss falls for as long as the disliked replies do, and their probability may go to text that nobody has
seen. So the anchor costs something wherever a logged token becomes less likely, in two parts. One is the squared fall
in its log-probability. That part is weak, so that a choice between words can still be learned. The other is the squared
rise in the log of its doubt, which is the chance of any other token. That part is strong, since a reply is garbled
where a token that was nearly certain no longer is.
"""

from torch import Tensor

from lit_align.losses import Loss

PER_BETA = 0.06  # the default weight, since a loss's gradient grows with its beta. Chosen on the simulated products
LARGEST_BETA = 0.1  # losses that usually have a larger one divide by a reply's length
DOUBT_FACTOR = 6  # the weight of the second part, beside that of the first
_LEAST_DOUBT = 1e-4  # below this, rounding would decide the chance of the other tokens


def default_weight(loss: Loss) -> float:
    """Return the weight of a run that names none."""
    return round(PER_BETA * min(loss.beta, LARGEST_BETA), 12)


def drift(logps: Tensor, ref_logps: Tensor) -> Tensor:
    """Return the anchor's sum over some tokens, from the log-probs that the two models give them."""
    fall = (ref_logps - logps).clamp(min=0)
    doubt = (_log_doubt(logps) - _log_doubt(ref_logps)).clamp(min=0)
    return (fall.square() + DOUBT_FACTOR * doubt.square()).sum() / 2


def _log_doubt(logps: Tensor) -> Tensor:
    return (_LEAST_DOUBT - logps.clamp(max=0).expm1()).log()
