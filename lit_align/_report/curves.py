"""A run's logged values, as curves."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from lit_align._core.metrics_csv import read_rows

Curves = dict[str, np.ndarray]  # by logged name: one (step, value) row for each finite value


def read_curves(path: Path) -> Curves:
    """Return the finite values of each logged name."""
    points = defaultdict(list)
    for row in read_rows(path):
        for name, cell in row.items():
            with suppress(TypeError, ValueError):  # not logged at this step
                if math.isfinite(float(cell)):
                    points[name].append((float(row["step"]), float(cell)))
    return {name: np.array(rows) for name, rows in points.items()}
