"""A model and token sequences in, one log-prob per completion out."""

from lit_align._scoring.scorer import Scorer

__all__ = ["Scorer"]
