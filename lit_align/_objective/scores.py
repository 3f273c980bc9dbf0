"""A batch's scores by name, and what a loss makes of them row by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_align._core.batch import Row, Side
from lit_align._core.errors import UserError
from lit_align._core.ranks import to_device
from lit_align.losses import Loss, PairedLoss, Scores
from lit_align.metrics import PairedMetrics, UnpairedMetrics

Metrics = PairedMetrics | UnpairedMetrics


@dataclass
class PairScores:
    """The scores of a batch of pairs."""

    chosen: Scores
    rejected: Scores
    router_loss: Tensor | None = None  # of a mixture of experts, times its coefficient
    anchor: Tensor | None = None  # its sum over the batch, before its weight. Only in training


@dataclass
class ReplyScores:
    """The scores of a batch of labelled replies."""

    replies: Scores
    desirable: Tensor
    partners: Scores | None = None  # of other prompts' replies, if the loss has a KL estimate: perhaps fewer, or none
    router_loss: Tensor | None = None
    anchor: Tensor | None = None


BatchScores = PairScores | ReplyScores


def combined(function: Callable[..., Tensor], *parts: Any) -> Any:
    """Return scores whose every tensor is `function` of that tensor in each of the parts, with no batch's sums."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Tensor):
        return function(*parts)
    if isinstance(first, dict):
        names = [name for name in first if name not in ("router_loss", "anchor")]
        return {name: combined(function, *(part[name] for part in parts)) for name in names}
    return type(first)(**combined(function, *map(vars, parts)))


def joined(parts: Sequence[BatchScores]) -> BatchScores:
    """Return several batches' scores as one."""
    return combined(lambda *tensors: torch.cat(tensors), *parts)


def sides_of(loss: Loss) -> tuple[Side, ...]:
    """The completions of a row that a loss needs scored."""
    if isinstance(loss, PairedLoss):
        return ("reply", "rejected")
    return ("reply", "partner") if loss.needs_kl else ("reply",)


def rows_with(side: Side, rows: Sequence[Row]) -> list[Row]:
    """Return the rows of which that side is scored."""
    return [row for row in rows if getattr(row, side) is not None]


def scores_of_rows(
    rows: Sequence[Row], logps: Mapping[Side, Tensor], ref_logps: Mapping[Side, Tensor], extra_names: Sequence[str]
) -> BatchScores:
    """Return the rows' log-probs as the scores that a loss takes. `extra_names` serve a rank that has no rows."""
    names = list(rows[0].extra or ()) if rows else extra_names
    device = logps["reply"].device
    scores = {}
    for side, logp in logps.items():
        scored = rows_with(side, rows)
        length = to_device([int(row.side(side).scored.sum()) for row in scored], device, torch.float32)
        extra = {name: to_device([(row.extra or {})[name] for row in scored], device, torch.float32) for name in names}
        scores[side] = Scores(logp, ref_logps[side] if ref_logps else torch.zeros_like(logp), length, extra)
    if "rejected" in scores:
        return PairScores(scores["reply"], scores["rejected"])
    desirable = to_device([bool(row.desirable) for row in rows], device, torch.bool)
    return ReplyScores(scores["reply"], desirable, scores.get("partner"))


def own_replies(scores: BatchScores) -> dict[str, Scores]:
    """The rows' own replies, by the prefix of their names in `predict`."""
    if isinstance(scores, PairScores):
        return {"chosen_": scores.chosen, "rejected_": scores.rejected}
    return {"": scores.replies}


def finite(scores: BatchScores) -> Tensor:
    """For each row, whether its log-probs are finite. A partner's, where not all have one, counts against all rows."""
    flags = torch.stack([side.log_ratio for side in own_replies(scores).values()]).isfinite().all(0)
    if isinstance(scores, PairScores) or scores.partners is None:
        return flags
    partners = scores.partners.log_ratio.isfinite()
    return flags & (partners if len(partners) == len(flags) else partners.all())


def baseline_sample(loss: Loss, scores: ReplyScores) -> Tensor:
    """The log-ratios whose mean an unpaired loss compares with. There may be none."""
    if scores.partners is not None:
        return scores.partners.log_ratio.detach()
    if loss.needs_mean:
        return scores.replies.log_ratio.detach()
    return scores.replies.logp.new_zeros(0)


def losses(loss: Loss, scores: BatchScores, baseline: Tensor | None) -> Tensor:
    """One value a row."""
    arguments: tuple[Any, ...]
    if isinstance(scores, PairScores):
        replies, arguments = scores.chosen, (scores.chosen, scores.rejected)
        desirable = torch.ones_like(replies.logp, dtype=torch.bool)
    else:
        replies, arguments = scores.replies, (scores.replies, scores.desirable, baseline)
        desirable = scores.desirable
    with torch.autocast(replies.logp.device.type, enabled=False):
        values = loss(*arguments)
    if values.shape != replies.logp.shape:
        raise UserError(f"{type(loss).__name__} must return one loss per example, not shape {tuple(values.shape)}.")
    return values - loss.sft_weight * desirable * replies.logp / replies.length if loss.sft_weight else values


def new_metrics(loss: Loss, world_size: int = 1) -> Metrics:
    """Return the metrics of a loss. The job's size says whether they sync: a process group may be left over."""
    return (PairedMetrics if isinstance(loss, PairedLoss) else UnpairedMetrics)(sync_on_compute=world_size > 1)


def record(metrics: Metrics, loss: Loss, scores: BatchScores, values: Tensor | None = None) -> None:
    if isinstance(scores, PairScores):
        chosen, rejected = scores.chosen, scores.rejected
        logps = {"chosen_logps": chosen.logp, "rejected_logps": rejected.logp}
        metrics.update(loss.reward(chosen), loss.reward(rejected), **logps, loss=values)  # type: ignore[arg-type]
    else:
        assert isinstance(metrics, UnpairedMetrics)
        kl = baseline_sample(loss, scores) if loss.needs_kl else None
        metrics.update(loss.reward(scores.replies), scores.desirable, logps=scores.replies.logp, loss=values, kl=kl)


def predictions(loss: Loss, scores: BatchScores, index: Sequence[int] | None) -> list[dict[str, Any]]:
    """One record a row."""
    table: dict[str, list] = {} if index is None else {"index": list(index)}
    if isinstance(scores, ReplyScores):
        table["label"] = scores.desirable.tolist()
    for prefix, side in own_replies(scores).items():
        table |= {f"{prefix}reward": loss.reward(side).tolist(), f"{prefix}logp": side.logp.tolist()}
        if loss.needs_reference:
            table[f"{prefix}ref_logp"] = side.ref_logp.tolist()
        table[f"{prefix}tokens"] = side.length.long().tolist()
    return [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
