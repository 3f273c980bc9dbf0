"""Learns from thumbs which replies users like, beyond what their prompts explain."""

from collections.abc import Sequence

import numpy as np
import torch

from lit_align._core import stats
from lit_align._core.stats import Estimate
from lit_align._rater.impressions import Impression

PENALTIES = np.logspace(-3, 3, 25)  # as multiples of the inputs' mean sum of squares
FOLDS = 5
PROMPT_COMPONENTS, REPLY_COMPONENTS = 128, 192
BENDS = 320  # random hinges on a reply's features, which let the fit follow how two of them combine
MEASURE_WEIGHT = 0.2  # the standard deviation of each plain measure, beside hidden states of 1 in all
FEWEST_PROMPTS = 10  # with each label
CONTRASTED = 0.9  # where this share of the replies has a sibling with the other label, siblings are compared directly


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


class Rater:
    """A reply's chance of a thumb up: what is usual for its prompt, and a part for how the reply differs from usual.

    Without that split, thumbs that follow the topic would look like a taste in replies.
    """

    def __init__(self, seen: Sequence[Impression], liked: np.ndarray, group: np.ndarray) -> None:
        """Fit labelled replies. Those of one `group` share a prompt, and `can_fit` must hold."""
        self._of_prompt = Components(np.stack([each.prompt for each in seen]), PROMPT_COMPONENTS)
        self._of_reply = Components(np.stack([each.reply for each in seen]), REPLY_COMPONENTS)
        self._known_measures = _measures(seen)
        prompts, replies, thumbs = self._prompts(seen), self._replies(seen), liked.astype(float)
        both = np.column_stack([thumbs, replies])
        self._usual_thumb, self._usual_reply = Ridge(prompts, thumbs), Ridge(prompts, replies)
        usual = _group_means(both, group)
        if np.mean((usual[:, 0] > 0) & (usual[:, 0] < 1)) < CONTRASTED:
            usual = np.column_stack([cross_predict(prompts, thumbs, group), cross_predict(prompts, replies, group)])
        thumb_left, reply_left = (both - usual)[:, 0], (both - usual)[:, 1:]
        self._taste = Ridge(reply_left, thumb_left)
        self.skill = _correlation(cross_predict(reply_left, thumb_left, group), thumb_left, group)

    @staticmethod
    def can_fit(liked: np.ndarray, group: np.ndarray) -> bool:
        """Return whether enough prompts have each label."""
        return min(len(np.unique(group[mask])) for mask in (liked, ~liked)) >= FEWEST_PROMPTS

    @property
    def has_skill(self) -> bool:
        """Whether it predicts thumbs that it has not seen, beyond chance. If not, its chances mean nothing."""
        return stats.above(self.skill, 0)

    def rate(self, seen: Sequence[Impression]) -> tuple[np.ndarray, np.ndarray]:
        """Return each reply's chance of a thumb up, and a row that, times standard normal numbers, draws its error."""
        prompts = self._prompts(seen)
        unusual = self._replies(seen) - self._usual_reply(prompts)
        return (self._usual_thumb(prompts) + self._taste(unusual)).clip(0, 1), unusual @ self._taste.error

    def _prompts(self, seen: Sequence[Impression]) -> np.ndarray:
        return self._of_prompt(np.stack([each.prompt for each in seen]))

    def _replies(self, seen: Sequence[Impression]) -> np.ndarray:
        known = self._known_measures
        measures = _measures(seen).clip(known.min(0), known.max(0))  # the thumbs say nothing of what lies beyond
        measures = MEASURE_WEIGHT * (measures - known.mean(0)) / (known.std(0) + 1e-6)
        plain = np.column_stack([self._of_reply(np.stack([each.reply for each in seen])), measures])
        rng = np.random.default_rng(0)
        bent = plain @ rng.normal(size=(plain.shape[1], BENDS)) + rng.normal(0, 0.5, BENDS)
        return np.column_stack([plain, 6 * bent.clip(min=0) / BENDS**0.5])


def _measures(seen: Sequence[Impression]) -> np.ndarray:
    """Return each reply's length, and its mean and greatest surprise."""
    return np.array([(np.log(len(each.ids)), each.surprise.mean(), each.surprise.max()) for each in seen])


def _group_means(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    _, member, sizes = np.unique(group, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, member, values)
    return (sums / sizes[:, None])[member]


def _correlation(predicted: np.ndarray, actual: np.ndarray, group: np.ndarray) -> Estimate:
    """Return the correlation of cross-validated predictions with what they predict."""
    predicted, actual = predicted - predicted.mean(), actual - actual.mean()
    products = predicted * actual / max(predicted.std() * actual.std(), 1e-12)
    # Each of two rows helps to predict the other, so chance counts twice. Resampling sees it once.
    return stats.stretched(stats.mean(products, group), 2**0.5, within=(-1, 1))
