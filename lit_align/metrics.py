"""Metrics of preference training, right on any number of ranks and in any precision.

Each keeps sums and counts in one tensor of a fixed shape, and divides last. `update` never waits for the device.
`compute` costs one all-reduce, so every rank must call it, whether or not it saw a row.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_align._core.errors import UserError
from lit_align._core.stats import plain_auroc

__all__ = ["PairedMetrics", "RewardAUROC", "UnpairedMetrics"]

# A smaller margin is a tie. Before step 1, rounding alone would decide, and differently on each layout.
_ROUNDING = 1e-5
_MEANS = ("loss", "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")
_OF_A_STEP = ("anchor", "kl_share", "tokens_per_second")  # what the module adds in training


def _all_reduce(state: Tensor, group: Any = None) -> list[Tensor]:
    """Stands in for torchmetrics' barrier and two gathers. It sums the list, so a list of the total will do."""
    total = state.clone()
    torch.distributed.all_reduce(total, group=group)
    return [total]


def _widest(state: Tensor, device: torch.device) -> Tensor:
    state = torch.zeros_like(state, device="cpu") if state.is_meta else state
    return state.to(device, torch.float32 if device.type == "mps" else torch.float64)


def _check_shapes(**values: Tensor | None) -> None:
    """Broadcasting would give a wrong number and no error."""
    shapes = {name: tuple(value.shape) for name, value in values.items() if value is not None}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise UserError(f"Pass one value per example, as 1-D tensors of the same length. The shapes are {shapes}.")


class _Summed(Metric):
    """A metric whose whole state is one tensor that adds up over updates and ranks.

    Updates are out of place: a state that was reset during validation is an inference tensor.
    """

    is_differentiable = False
    full_state_update = False
    state: Tensor

    def __init__(self, shape: tuple[int, int], **kwargs: Any) -> None:
        # With a cache, a rank with no new rows would skip the all-reduce that the others wait in.
        super().__init__(**{"dist_sync_fn": _all_reduce, "compute_with_cache": False} | kwargs)
        self.add_state("state", _widest(torch.zeros(shape), self.device), dist_reduce_fx="sum")

    @property
    def update_called(self) -> bool:
        """A rank without rows is normal, so `compute` has nothing to warn of."""
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Self:
        """Follow the owner to its device, but not to its dtype: in bf16 a count sticks at 256."""
        self._device = fn(torch.zeros(1, device=self.device)).device
        self._defaults["state"] = _widest(torch.zeros_like(self.state, device="cpu"), self.device)
        self.state = _widest(self.state, self.device)
        return self


class _Means(_Summed):
    """A sum and a count for each of `_names`."""

    _names: ClassVar[tuple[str, ...]]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((len(self._names), 2), **kwargs)

    def _add(self, values: dict[str, Tensor | None], masks: dict[str, Tensor]) -> None:
        rows = []
        for name in self._names:
            value = values.get(name)
            if value is None:
                rows.append(self.state.new_zeros(2))
                continue
            value = value.detach().to(self.state.dtype)
            mask = masks[name] if name in masks else torch.ones_like(value, dtype=torch.bool)
            rows.append(torch.stack([value.where(mask, 0).sum(), mask.sum(dtype=value.dtype)]))
        self.state = self.state + torch.stack(rows)

    def add_sum(self, name: str, total: Tensor | float, count: float) -> None:
        """Add to one mean's sum and count. This serves the module, and is no part of the public interface."""
        sums = torch.zeros_like(self.state)
        sums[self._names.index(name), 0].fill_(total)  # assigning a number would wait for the device
        sums[self._names.index(name), 1].fill_(count)
        self.state = self.state + sums

    def compute(self) -> dict[str, Tensor]:
        """The counts, and the mean of everything that was seen at least once on some rank."""
        return self._means(self.state)

    def compute_on_host(self) -> dict[str, Tensor]:
        """Return what `compute` does, with one wait for the device in all. This too serves the module alone."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._means(self.state.cpu())

    def _means(self, state: Tensor) -> dict[str, Tensor]:
        sums, counts = state.unbind(1)
        result = {
            name: mean for name, mean, count in zip(self._names, sums / counts, counts.tolist(), strict=True) if count
        }
        if "rewards/chosen" in result and "rewards/rejected" in result:
            result["rewards/margins"] = result["rewards/chosen"] - result["rewards/rejected"]
        if "kl_raw" in result:
            result["kl"] = result["kl_raw"].clamp(min=0)
        for side in ("chosen", "rejected"):
            result[f"count/{side}"] = counts[self._names.index(f"rewards/{side}")]
        return result


class UnpairedMetrics(_Means):
    """Mean loss, KL estimate, and rewards and log-probs by label. Chosen means desirable.

    Keyword arguments go to `torchmetrics.Metric`.
    """

    _names = (*_MEANS, *_OF_A_STEP, "kl_raw")

    def update(
        self,
        rewards: Tensor,
        desirable: Tensor,
        *,
        logps: Tensor | None = None,
        loss: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> None:
        """
        Args:
            rewards: One per example.
            desirable: True or 1 for a desirable example; False, 0 or -1 for an undesirable one.
            logps: One per example.
            loss: One per example.
            kl: The log-ratios of any number of mismatched pairs.
        """
        _check_shapes(rewards=rewards, desirable=desirable, logps=logps, loss=loss)
        values = {"loss": loss, "kl_raw": kl}
        masks: dict[str, Tensor] = {}
        for side, mask in (("chosen", desirable > 0), ("rejected", desirable <= 0)):
            values |= {f"rewards/{side}": rewards, f"logps/{side}": logps}
            masks |= {f"rewards/{side}": mask, f"logps/{side}": mask}
        self._add(values, masks)


class PairedMetrics(_Means):
    """Mean loss, rewards, log-probs, and the share of pairs whose chosen reply has the higher reward.

    Keyword arguments go to `torchmetrics.Metric`.
    """

    _names = (*_MEANS, *_OF_A_STEP, "rewards/accuracies")

    def update(
        self,
        chosen_rewards: Tensor,
        rejected_rewards: Tensor,
        *,
        chosen_logps: Tensor | None = None,
        rejected_logps: Tensor | None = None,
        loss: Tensor | None = None,
    ) -> None:
        """Each argument holds one value per pair. A tie, which is a margin of at most 1e-5, counts as a miss."""
        values = {
            "loss": loss,
            "rewards/chosen": chosen_rewards,
            "rewards/rejected": rejected_rewards,
            "logps/chosen": chosen_logps,
            "logps/rejected": rejected_logps,
        }
        _check_shapes(**values)
        self._add(values | {"rewards/accuracies": chosen_rewards - rejected_rewards > _ROUNDING}, {})


class RewardAUROC(_Summed):
    """The chance that a desirable reply has a higher reward than an undesirable one. A tie counts half.

    Args:
        num_rows: The size of the data set.
        kwargs: Go to `torchmetrics.Metric`.
    """

    higher_is_better = True

    def __init__(self, num_rows: int, **kwargs: Any) -> None:
        if not isinstance(num_rows, int) or num_rows < 0:
            raise UserError(f"RewardAUROC: num_rows must be the size of the data set, but is {num_rows!r}.")
        super().__init__((num_rows, 3), **kwargs)
        self.num_rows = num_rows

    def update(self, index: Tensor, rewards: Tensor, desirable: Tensor) -> None:
        """`index` is each row's place in the set, below `num_rows`. A row seen again counts once, at its mean."""
        _check_shapes(index=index, rewards=rewards, desirable=desirable)
        columns = [rewards.detach(), desirable > 0, torch.ones_like(rewards)]
        rows = torch.stack([column.to(self.state.dtype) for column in columns], dim=1)
        self.state = self.state.index_add(0, index.long(), rows)

    def compute(self) -> dict[str, Tensor]:
        """`rewards/auroc`, or nothing unless both labels were seen."""
        sums, desirable, visits = self.state[self.state[:, 2] > 0].unbind(1)
        rewards = sums / visits
        value = plain_auroc(rewards.cpu().numpy(), (desirable > 0).cpu().numpy())
        return {} if value is None else {"rewards/auroc": rewards.new_tensor(value)}
