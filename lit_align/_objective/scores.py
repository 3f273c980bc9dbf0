"""A batch's scores by name, and what a loss makes of them row by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from lit_align._core.batch import Batch, Row, Side
from lit_align._core.errors import UserError
from lit_align._core.ranks import to_device
from lit_align.losses import Loss, PairedLoss, Scores
from lit_align.metrics import PairedMetrics, UnpairedMetrics

Metrics = PairedMetrics | UnpairedMetrics


@dataclass
class _Named:
    """What the scores of pairs and of single replies have in common."""

    router_loss: Tensor | None = field(default=None, kw_only=True)  # of a mixture of experts, times its coefficient

    def _map(self, function: Callable[[Tensor], Tensor], without: str = "") -> Self:
        names = [each.name for each in fields(self) if each.name not in ("router_loss", without)]
        return replace(self, router_loss=None, **{name: _mapped(getattr(self, name), function) for name in names})

    def detached(self, device: torch.device | str | None = None, rows: int | None = None) -> Self:
        """The first `rows`, or all, without their gradient."""
        return self._map(lambda tensor: tensor.detach()[:rows].to(device))

    def in_order(self, order: Tensor) -> Self:
        return self._map(lambda tensor: tensor[order], without="partners")


@dataclass
class PairScores(_Named):
    """The scores of a batch of pairs."""

    chosen: Scores
    rejected: Scores


@dataclass
class ReplyScores(_Named):
    """The scores of a batch of labelled replies."""

    replies: Scores
    desirable: Tensor
    partners: Scores | None = None  # of other prompts' replies, for the KL estimate: perhaps fewer, or none


BatchScores = PairScores | ReplyScores


def sides_of(loss: Loss) -> tuple[Side, ...]:
    """The completions of a row that a loss needs scored."""
    if isinstance(loss, PairedLoss):
        return ("reply", "rejected")
    return ("reply", "partner") if loss.needs_kl else ("reply",)


def name_scores(
    batch: Batch,
    logps: Mapping[Side, Tensor],
    ref_logps: Mapping[Side, Tensor],
    router_loss: Tensor | None,
    extra_names: Sequence[str] = (),
) -> BatchScores:
    """Return a batch's log-probs as the scores that a loss takes."""
    scores = scores_of_rows(batch.rows, logps, ref_logps, extra_names)
    if isinstance(scores, ReplyScores) and "partner" in logps and any(row.partner for row in batch.rows):
        scores = replace(scores, partners=_side_scores(batch.rows_for("partner"), "partner", logps, ref_logps, ()))
    return replace(scores, router_loss=router_loss)


def scores_of_rows(
    rows: Sequence[Row],
    logps: Mapping[Side, Tensor],
    ref_logps: Mapping[Side, Tensor],
    extra_names: Sequence[str] = (),
) -> BatchScores:
    """Return the scores of the rows' own replies. `extra_names` serve a rank that has no rows."""
    names = list(rows[0].extra or ()) if rows else extra_names
    first = _side_scores(rows, "reply", logps, ref_logps, names)
    if "rejected" in logps:
        return PairScores(first, _side_scores(rows, "rejected", logps, ref_logps, names))
    return ReplyScores(first, to_device([bool(row.desirable) for row in rows], first.logp.device, torch.bool))


def _side_scores(
    rows: Sequence[Row],
    side: Side,
    logps: Mapping[Side, Tensor],
    ref_logps: Mapping[Side, Tensor],
    names: Sequence[str],
) -> Scores:
    logp = logps[side]
    length = to_device([int(row.side(side).scored.sum()) for row in rows], logp.device, torch.float32)
    extra = {name: to_device([(row.extra or {})[name] for row in rows], logp.device, torch.float32) for name in names}
    return Scores(logp, ref_logps[side] if ref_logps else torch.zeros_like(logp), length, extra)


def joined(parts: Sequence[BatchScores]) -> BatchScores:
    """Several batches' scores as one."""

    def join(values: list[Any]) -> Any:
        values = [value for value in values if value is not None]
        if not values or isinstance(values[0], Tensor):
            return torch.cat(values) if values else None
        if isinstance(values[0], dict):
            return {name: join([value[name] for value in values]) for name in values[0]}
        names = [each.name for each in fields(values[0]) if each.name != "router_loss"]
        return type(values[0])(**{name: join([getattr(value, name) for value in values]) for name in names})

    return join(list(parts))


def _mapped(value: Scores | Tensor | None, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Scores):
        extra = {name: function(column) for name, column in value.extra.items()}
        return Scores(function(value.logp), function(value.ref_logp), function(value.length), extra)
    return None if value is None else function(value)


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
    if loss.needs_kl and scores.partners is not None:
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


def new_metrics(loss: Loss) -> Metrics:
    """They sync nothing: whoever holds them knows which ranks belong to the job."""
    return (PairedMetrics if isinstance(loss, PairedLoss) else UnpairedMetrics)(sync_on_compute=False)


def record(metrics: Metrics, loss: Loss, scores: BatchScores, values: Tensor | None = None) -> None:
    if isinstance(scores, PairScores):
        chosen, rejected = scores.chosen, scores.rejected
        logps = {"chosen_logps": chosen.logp, "rejected_logps": rejected.logp}
        metrics.update(loss.reward(chosen), loss.reward(rejected), **logps, loss=values)  # type: ignore[arg-type]
    else:
        assert isinstance(metrics, UnpairedMetrics)
        kl = baseline_sample(loss, scores) if loss.needs_kl else None
        metrics.update(loss.reward(scores.replies), scores.desirable, logps=scores.replies.logp, loss=values, kl=kl)


def labelled_rewards(loss: Loss, scores: BatchScores) -> tuple[Tensor, Tensor]:
    """Each reply's reward, and whether it is desirable or chosen."""
    if isinstance(scores, ReplyScores):
        return loss.reward(scores.replies), scores.desirable
    rewards = torch.cat([loss.reward(scores.chosen), loss.reward(scores.rejected)])
    return rewards, torch.arange(len(rewards), device=rewards.device) < len(scores.chosen.logp)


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
