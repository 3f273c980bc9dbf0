"""What a run's held-out data can show, worked out before it trains."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from lit_align._core.batch import BatchSpec
from lit_align._data.prepare import validation_splits
from lit_align._data.tokens.families import Keys, copies
from lit_align._data.tokens.split import Split

_STANDARD_ERRORS = 2.8  # a gain of so many is beyond chance, at 95%, in four runs of five


class Power(TypedDict):
    """How much held-out data a verdict will have."""

    held_out_prompts: int
    smallest_gain: float | None  # in AUROC above 0.5. None where no ranking can show one


def judged_splits(splits: Mapping[str, Split], *, picks_best: bool = False) -> dict[str, Split]:
    """Return the splits that the verdict rests on. Those that picked the best step give way to the test data."""
    test = {"test": splits["test"]} if "test" in splits else {}
    validation = validation_splits(splits)
    return (test or validation) if picks_best else (validation or test)


def power_of(held_out: Mapping[str, Split], spec: BatchSpec) -> Power:
    """Return the number of unseen prompts, and the smallest gain that so many usually show."""
    if not held_out:
        return Power(held_out_prompts=0, smallest_gain=None)
    keys = Keys([split.keys for split in held_out.values()])
    prompts, desirable = copies(keys), keys["desirable"]
    unseen = ~np.concatenate([split.trained_on for split in held_out.values()])
    good, bad = set(prompts[unseen & desirable]), set(prompts[unseen & (~desirable | spec.paired)])
    gain = None
    if good and bad:
        gain = _STANDARD_ERRORS * math.sqrt((len(good) + len(bad) + 1) / (12 * len(good) * len(bad)))
    return Power(held_out_prompts=len(good | bad), smallest_gain=round(gain, 3) if gain and gain < 0.5 else None)


def describe_power(power: Power, *, supervised: bool) -> str:
    """Return one line for the terminal."""
    prompts = f"{power['held_out_prompts']:,} held-out prompts"
    if supervised and power["held_out_prompts"]:
        return prompts
    if power["smallest_gain"] is None:
        return f"{prompts}, too few for a verdict. Give data.val, or more data"
    return f"{prompts}, which can show an AUROC of {0.5 + power['smallest_gain']:.2f} or more (0.5 is chance)"
