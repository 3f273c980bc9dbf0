"""The geometry of the page's charts. The template turns it into SVG."""

from typing import NamedTuple

import numpy as np

from lit_align._core.metrics_csv import Curves

LEFT, RIGHT, TOP, BOTTOM = 46, 306, 8, 150  # the plotting area, in a view box of 320 by 172
MAX_POINTS = 200

# Each chart's title, and the colour of each quantity in it. Training is drawn as a line and validation as dots.
PANELS = {
    "Loss": {"loss": "plain"},
    "Rewards": {"rewards/chosen": "good", "rewards/rejected": "bad"},
    "Reward margin": {"rewards/margins": "plain"},
    "Log-probability": {"logps/chosen": "good", "logps/rejected": "bad"},
    "KL estimate": {"kl": "plain", "kl_raw": "faint"},
    "Gradient norm": {"grad_norm": "plain"},
}
RUN_PANELS = {
    "train/loss": "Training loss",
    "val/loss": "Validation loss",
    "train/rewards/margins": "Reward margin in training",
    "val/rewards/margins": "Reward margin in validation",
    "val/logps/chosen": "Log-probability of desirable replies in validation",
    "train/grad_norm": "Gradient norm",
}
RUN_COLOURS = 8  # in the style sheet


class Series(NamedTuple):
    """One line or one set of bars in a chart."""

    name: str
    colour: str
    shape: str  # "line", "dots" or "area"
    points: np.ndarray  # [n, 2]


class Chart(NamedTuple):
    """A chart, as the page draws it."""

    title: str
    series: list[Series]  # in view-box coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts_of(panels: dict[str, list[Series]]) -> list[Chart]:
    """Return a chart for each title that has a series."""
    return [_chart(title, series) for title, series in panels.items() if series]


def curve_charts(curves: Curves) -> list[Chart]:
    panels = {}
    for title, colours in PANELS.items():
        panels[title] = [
            Series(name, colour, "line" if stage == "train" and len(curves[name]) > 1 else "dots", _thin(curves[name]))
            for stage in ("train", "val")
            for quantity, colour in colours.items()
            if (name := f"{stage}/{quantity}") in curves
        ]
    return charts_of(panels)


def run_charts(runs: dict[str, Curves]) -> list[Chart]:
    """The first runs of a sweep, side by side."""
    panels = {}
    for quantity, title in RUN_PANELS.items():
        panels[title] = [
            Series(name, f"run{place}", "line", _thin(curves[quantity]))
            for place, (name, curves) in zip(range(RUN_COLOURS), runs.items(), strict=False)
            if quantity in curves
        ]
    return charts_of(panels)


def reward_chart(histogram: dict[str, list[float]]) -> Chart:
    """Each label as a share of its own rows, so that a rare label still shows."""
    series = []
    for label, colour in (("desirable", "good"), ("undesirable", "bad")):
        if total := sum(histogram[label]):
            heights = np.pad(np.repeat(histogram[label], 2) / total, 1)
            outline = np.column_stack([np.repeat(histogram["edges"], 2), heights])
            series.append(Series(f"{label} ({total})", colour, "area", outline))
    return _chart("Share of held-out replies, by reward", series)


def _thin(points: np.ndarray) -> np.ndarray:
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))])


def _chart(title: str, series: list[Series]) -> Chart:
    points = np.concatenate([one.points for one in series])
    low, high = points.min(0), points.max(0)
    flat = high - low <= 1e-6 * np.maximum(np.abs(high), 1e-6)
    margin = flat * np.maximum(np.abs(high) / 10, 1)
    low, high = low - margin, high + margin
    origin = np.array([LEFT, BOTTOM])
    scale = (np.array([RIGHT, TOP]) - origin) / (high - low)
    x_ticks, y_ticks = (
        [(round(origin[i] + (tick - low[i]) * scale[i], 1), f"{tick:g}") for tick in _ticks(low[i], high[i])]
        for i in (0, 1)
    )
    placed = [one._replace(points=(origin + (one.points - low) * scale).round(1)) for one in series]
    return Chart(title, placed, x_ticks, y_ticks)


def _ticks(low: float, high: float) -> list[float]:
    """Two to five round numbers in the range."""
    power = 10 ** np.floor(np.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) < 5)
    return [i * step for i in range(int(np.ceil(low / step)), int(np.floor(high / step)) + 1)]
