"""The order of rows from several sets, in given shares.

A fixed pattern says which set and label each place in an epoch takes, so that any run of places holds the shares.
Each set then fills its places from shuffle after shuffle of its rows, and the next epoch goes on where this one ends.
"""

from functools import lru_cache

import numpy as np

from lit_align._core.errors import UserError
from lit_align._data.tokens.split import Split


def places(split: Split, length: int, *, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    """The set and the label of each place in an epoch. Unless it is balanced, the labels mean nothing."""
    assert split.shares is not None
    leans = [0] * len(split.shares)  # 1 or -1 for a set that has only one label
    if balanced:
        labels = (split.desirable[split.part == part] for part in range(len(leans)))
        leans = [int(held.any()) - int(not held.all()) for held in labels]
    for lean, label in ((1, "desirable"), (-1, "undesirable")):
        parts = np.flatnonzero(np.equal(leans, lean))
        if (share := sum(split.shares[part] for part in parts)) > 0.5 + 1e-9:
            raise UserError(
                f"data.mix gives {share:.0%} of the rows to {' and '.join(split.part_names[part] for part in parts)}, "
                f"where all are {label}, so steps cannot be balanced. Lower that to half, or set data.balance to none."
            )
    return _pattern(tuple(round(share * 1e9) for share in split.shares), tuple(leans), length)


def require_all_drawn(split: Split, length: int, *, balanced: bool) -> None:
    """Refuse a mixture whose pattern gives no place to a set, or to one label of a set."""
    parts, labels = places(split, length, balanced=balanced)
    for part, name in enumerate(split.part_names):
        held, drawn = (
            np.unique(column).tolist() for column in (split.desirable[split.part == part], labels[parts == part])
        )
        if not drawn:
            raise UserError(
                f"data.mix gives {name} less than one of an epoch's {length:,} rows, so it would never be trained on. "
                "Raise its share, or leave it out."
            )
        if balanced and len(drawn) < len(held):
            left_out = "undesirable" if drawn[0] else "desirable"
            raise UserError(
                f"Under data.mix, balanced steps leave no place for {name}'s {left_out} rows. Raise its share, or set "
                "data.balance to none."
            )


@lru_cache(maxsize=1)
def _pattern(weights: tuple[int, ...], leans: tuple[int, ...], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each place goes to the set that is owed the most. Each two places hold both labels."""
    total, sets = sum(weights), [part for part, weight in enumerate(weights) if weight]
    may_follow = [[other for other in sets if not lean or leans[other] != lean] for lean in leans]
    owed, excess = [0] * len(weights), [0] * len(weights)  # rows times `total`; desirable less undesirable rows
    parts: list[int] = []
    labels: list[bool] = []
    while len(parts) < length:
        candidates = sets
        for _ in range(2):
            owed = [debt + weight for debt, weight in zip(owed, weights, strict=True)]
            parts.append(part := max(candidates, key=owed.__getitem__))
            owed[part] -= total
            candidates = may_follow[part]
        first, second = parts[-2:]
        good = (leans[first], -excess[first]) >= (leans[second], -excess[second])
        labels += [good, not good]
        excess[first] += 1 if good else -1
        excess[second] -= 1 if good else -1
    return np.array(parts[:length]), np.array(labels[:length])


def draw(rows: np.ndarray, groups: np.ndarray, count: int, epoch: int, seed: list[int]) -> np.ndarray:
    """An epoch's `count` of `rows`. Rows of one group follow each other, and none repeats before all were drawn."""
    first, start = divmod(epoch * count, len(rows))
    groups = np.unique(groups, return_inverse=True)[1]
    rounds = [
        rows[np.argsort(np.random.default_rng([*seed, number]).permutation(len(rows))[groups], kind="stable")]
        for number in range(first, first + (start + count) // len(rows) + 1)
    ]
    return np.concatenate(rounds)[start : start + count]
