"""Which held-out rows a run's verdict will rest on."""

from collections.abc import Mapping

import numpy as np

from lit_align._data.prepare import validation_splits
from lit_align._data.tokens.families import Keys, copies
from lit_align._data.tokens.split import Split


def judged_splits(splits: Mapping[str, Split], *, picks_best: bool = False) -> dict[str, Split]:
    """Return the splits that the verdict rests on. Those that picked the best step give way to the test data."""
    test = {"test": splits["test"]} if "test" in splits else {}
    validation = validation_splits(splits)
    return (test or validation) if picks_best else (validation or test)


def unseen_prompts(held_out: Mapping[str, Split]) -> int:
    """Return how many different prompts these splits have that were not trained on."""
    if not held_out:
        return 0
    prompts = copies(Keys([split.keys for split in held_out.values()]))
    return len(np.unique(prompts[~np.concatenate([split.trained_on for split in held_out.values()])]))
