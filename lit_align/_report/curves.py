"""Read a run's `metrics.csv`."""

import csv
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

Curves = dict[str, np.ndarray]  # by logged name: one (step, value) row for each finite value


def read_curves(path: Path) -> Curves:
    if not path.is_file():
        return {}
    points = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for name, cell in row.items():
                try:
                    step, value = float(row["step"]), float(cell)
                except (KeyError, TypeError, ValueError):  # not logged at this step, or a line cut short
                    continue
                if math.isfinite(value):
                    points[name].append((step, value))
    return {name: np.array(rows) for name, rows in points.items()}
