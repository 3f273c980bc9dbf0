"""The linear algebra of the rater: fewer dimensions, and a ridge regression that knows its own error."""

import numpy as np
import torch

PENALTIES = np.logspace(-3, 3, 25)  # as multiples of the inputs' mean sum of squares
FOLDS = 5


class Components:
    """The main directions in which some rows vary, scaled to a total variance of 1."""

    def __init__(self, rows: np.ndarray, most: int) -> None:
        self._mean, self._spread = rows.mean(0), rows.std(0) + 1e-4
        standard = torch.from_numpy((rows - self._mean) / self._spread)
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            _, sizes, directions = torch.svd_lowrank(standard, q=min(most, *standard.shape))
        self._directions = (directions * len(rows) ** 0.5 / (sizes.norm() + 1e-6)).numpy()

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self._mean) / self._spread @ self._directions).astype(np.float64)


class Ridge:
    """A ridge regression of one output or several, with the penalty under which the outputs are likeliest."""

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        self._input_mean, self._output_mean = inputs.mean(0), outputs.mean(0)
        inputs, outputs = inputs - self._input_mean, outputs - self._output_mean
        sizes, directions = np.linalg.eigh(inputs.T @ inputs)
        sizes = sizes.clip(min=1e-9)
        along = directions.T @ (inputs.T @ outputs)
        strength = np.square(along).reshape(len(sizes), -1).sum(1)
        penalties = PENALTIES[:, None] * sizes.mean()
        unexplained = (np.square(outputs).sum() - (strength / (sizes + penalties)).sum(1)).clip(min=1e-9)
        best = np.argmin(len(inputs) * np.log(unexplained) + np.log1p(sizes / penalties).sum(1))
        self._weights = directions / (sizes + penalties[best]) @ along
        # Times standard normal numbers, this gives a draw of the weights' error.
        self.error = directions * np.sqrt(unexplained[best] / len(inputs) / (sizes + penalties[best]))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self._input_mean) @ self._weights + self._output_mean


def cross_predict(inputs: np.ndarray, outputs: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return each row's prediction from a fit that saw no row of its group."""
    fold = np.unique(group, return_inverse=True)[1] % FOLDS
    predicted = np.zeros(outputs.shape)
    for number in range(FOLDS):
        predicted[fold == number] = Ridge(inputs[fold != number], outputs[fold != number])(inputs[fold == number])
    return predicted
