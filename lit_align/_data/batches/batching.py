"""What the settings of batches mean where the user leaves them open."""

import os

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data.batches.sampler import MOST_REPEATS, Balance, Shuffle, StepLayout, require_all_drawn
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.split import Split

BATCH_SIZE = 8
MAX_TOKENS = 8192  # in a pass, where the user sets no size at all
# By default a prompt's pairs stay together, unless one prompt would then fill a long stretch of the epoch.
# Labelled rows do not, since that costs learning: see docs/results.md.
LARGEST_GROUP = 32
LARGEST_GROUP_SHARE = 0.01


def shuffle_of(split: Split, spec: BatchSpec, settings: DataSettings) -> Shuffle:
    """Return the order of the training rows, or refuse rows that cannot be balanced."""
    _require_enough_pairs(split)
    labels = split.desirable
    balance = _balance(split, spec, settings)
    if balance != "none" and (labels.all() or not labels.any()):
        raise UserError(
            f"All {len(labels)} training rows are {'desirable' if labels.all() else 'undesirable'}, so batches "
            "cannot be balanced. Add rows of the other label, or set `balance: none` (--data.balance none)."
        )
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    shuffle = Shuffle(seed, balance, keeps_together(split, spec, settings), settings.group_by_conversation)
    if split.shares:
        require_all_drawn(split, shuffle.length(split), balanced=balance != "none")
    return shuffle


def _require_enough_pairs(split: Split) -> None:
    """Refuse a paired loss on a log of thumbs, of which it would use next to nothing."""
    lone = sum(split.read_report["dropped"].get("no other reply", {}).values())
    paired = 2 * split.read_report["kept"].get("pair", 0)
    if paired < (paired + lone) / 10:
        raise UserError(
            f"This loss needs pairs, and only {paired:,} of {paired + lone:,} rated replies make one: the others are "
            "alone with their prompt. KTO trains on them all: --model.loss KTO."
        )


def keeps_together(split: Split, spec: BatchSpec, settings: DataSettings) -> bool:
    """Return whether a prompt's rows stand next to each other."""
    if settings.group_by_conversation or split.together:
        return True
    if settings.group_by_prompt is not None:
        return settings.group_by_prompt
    largest = np.unique(split.group, return_counts=True)[1].max(initial=0)
    return spec.paired and bool(1 < largest <= max(LARGEST_GROUP, LARGEST_GROUP_SHARE * len(split)))


def _balance(split: Split, spec: BatchSpec, settings: DataSettings) -> Balance:
    if spec.paired or spec.supervised:
        return "none"
    if settings.balance != "auto":
        return settings.balance
    good = int(split.desirable.sum())
    bad = len(split) - good
    if _weights_correct(spec.label_weights, good, bad):
        return "none"
    return "auto" if max(good, bad) > MOST_REPEATS * min(good, bad) else "oversample"


def warn_of_sizes(layout: StepLayout, shuffle: Shuffle, settings: DataSettings) -> None:
    """Say where a step of a fixed size is not quite what the settings suggest."""
    rows = layout.step_rows
    if settings.global_batch_size and layout.max_tokens and layout.batch_size != BATCH_SIZE:
        rank_zero_warn(
            f"data.batch_size={layout.batch_size} is not used: a step has data.global_batch_size={rows} rows, "
            f"and a pass at most data.max_tokens={layout.max_tokens} tokens. Change those, or set them to null."
        )
    if rows % 2 and shuffle.balance != "none":
        rank_zero_warn(f"A step of {rows} rows cannot be half desirable, so each is off by one. Give an even number.")


def _weights_correct(weights: tuple[float, float], good: int, bad: int) -> bool:
    """Return whether the loss's class weights correct over half of the imbalance, on a logarithmic scale.

    Up to 4/3 in favour of desirable rows does not count: that is the KTO paper's advice for balanced data.
    """
    for_good, for_bad = weights
    if good > bad:
        return bad * for_bad**2 > good * for_good**2
    return good < bad and good * (for_good * 3 / 4) ** 2 > bad * for_bad**2
