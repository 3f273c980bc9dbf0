"""Reads a run's `metrics.csv`, as rows or as curves."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

Curves = dict[str, np.ndarray]  # by logged name: one (step, value) row for each finite value


def read_rows(path: Path) -> list[dict[str, str]]:
    """Return the file's whole rows, or none if there is no file. A kill may have cut the last row short."""
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if None not in row.values() and row.get("step")]


def read_curves(path: Path) -> Curves:
    """Return the finite values of each logged name."""
    points = defaultdict(list)
    for row in read_rows(path):
        for name, cell in row.items():
            with suppress(TypeError, ValueError):  # not logged at this step
                if math.isfinite(float(cell)):
                    points[name].append((float(row["step"]), float(cell)))
    return {name: np.array(rows) for name, rows in points.items()}
