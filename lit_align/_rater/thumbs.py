"""The labelled replies that a rater learns from: a sample of bounded size and cost."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lit_align._core.batch import Request
from lit_align._data.tokens.families import Keys, copies
from lit_align._data.tokens.split import Split

FEWEST_ROWS, MOST_ROWS = 256, 4096
# Parameters times tokens, for work that nobody asked for by number. It takes a few minutes.
CPU_WORK, ACCELERATOR_WORK = 1e13, 1e16


class Thumbs(NamedTuple):
    """Labelled replies. A pair gives one that is liked and one that is not."""

    requests: list[Request]
    liked: np.ndarray
    group: np.ndarray  # near copies of a prompt share theirs


def affordable_tokens(model: Any) -> float:
    """Return how many tokens the model gets through in a few minutes, by its size and the kind of its device."""
    work = CPU_WORK if model.device.type == "cpu" else ACCELERATOR_WORK
    return work / sum(weight.numel() for weight in model.parameters())


def thumbs_of(splits: Iterable[Split], model: Any, rows: int | None = None) -> Thumbs:
    """Return the replies of so many rows, by prompt. By default as many as the model reads in a few minutes."""
    parts = [split.sample(rows or MOST_ROWS) for split in splits]
    group = copies(Keys([split.keys for split in parts]))
    places = [(split, index) for split in parts for index in range(len(split))]
    order = np.argsort(np.concatenate([split.group for split in parts]), kind="stable")  # they are hashes
    if rows is None:
        spent = np.concatenate([split.tokens for split in parts])[order].cumsum()
        rows = int(np.clip(spent.searchsorted(affordable_tokens(model)), FEWEST_ROWS, MOST_ROWS))
    requests, liked, groups = [], [], []
    for at in order[:rows]:
        split, index = places[at]
        row = split[index]
        # A user's own wording would teach the rater that surprising text is liked, and hide garbled replies.
        is_edited = split.read_report["turns"].get("edit") and split.example(index).edited
        for reply in row.replies[1:] if is_edited else row.replies:
            requests.append((row.prompt, reply))
            liked.append(bool(row.desirable) and reply is row.reply)
            groups.append(group[at])
    return Thumbs(requests, np.array(liked), np.array(groups))
