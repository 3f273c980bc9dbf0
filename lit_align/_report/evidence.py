"""Run two models on held-out data, one in memory at a time, and collect what they show."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from lit_align._core.batch import Completion, Request, Side, pieces_of
from lit_align._core.errors import UserError
from lit_align._core.packing import pack
from lit_align._data.tokens.split import JoinedSplits, Split
from lit_align._generation import sampling
from lit_align._generation.judge import Judge, JudgeFunction, judge_name, prompt_text
from lit_align._report import ranking, replies, stats
from lit_align._scoring import Scorer

SCORING_TOKENS = 4096  # in one forward pass
END_ROWS = 16
MAX_SAMPLES = 32  # kept in the report; all are measured

LogpsBySide = dict[Side, np.ndarray]  # one value a row, of its `reply`, and in a pair also of the `rejected` one


@dataclass(frozen=True)
class Options:
    """The settings of a report."""

    prompts: int = 16
    max_new_tokens: int = 64
    judge: str | JudgeFunction | None = None
    judge_label: str | None = None
    max_rows: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("prompts", 0), ("max_new_tokens", 1), ("max_rows", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise UserError(f"report.{name} must be at least {least}, not {value}.")
        if self.judge and not self.prompts:
            raise UserError("A judge needs replies to read. Set report.prompts above 0, or leave report.judge out.")
        if self.judge_label and not self.judge:
            raise UserError("report.judge_label is set, and report.judge is not. Name the judge.")

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"judge": self.judge and judge_name(self.judge)}


class Compared(NamedTuple):
    """The model before, or the model after."""

    load: Callable[[], nn.Module]
    tokenizer: Any
    split: Split | JoinedSplits  # the held-out data in this model's tokens
    logps: LogpsBySide | None = None  # of the whole split, where validation has already scored it


def nothing() -> dict[str, Any]:
    """The evidence of a run without held-out data."""
    unmeasured = dict.fromkeys(("held_out", "ranking", "replies", "judge", "export"))
    return {"supervised": False, **unmeasured, "samples": [], "problems": []}


class Shared(NamedTuple):
    """Some held-out rows, as each model's split numbers them. Two tokenizers may drop different rows as too long."""

    before: np.ndarray
    after: np.ndarray

    def take(self, which: np.ndarray) -> "Shared":
        return Shared(self.before[which], self.after[which])


def gather(
    before: Compared, after: Compared, options: Options, device: torch.device, default_rows: int | None = None
) -> dict[str, Any]:
    evidence, split = nothing(), after.split
    shared = _shared_rows(before.split, split)
    shared = shared.take(shuffle_prompts(split.group[shared.after]))
    limit = (options.max_rows or default_rows) if before.logps is None or after.logps is None else None
    scored = Shared(shared.before[:limit], shared.after[:limit])
    prompted = shared.take(np.sort(np.unique(split.group[shared.after], return_index=True)[1])[: options.prompts])

    old_logps, old = _run(before, scored.before, prompted.before, options, device, evidence["problems"])
    new_logps, new = _run(after, scored.after, prompted.after, options, device, evidence["problems"])
    if not all(np.isfinite(logp).all() for logp in old_logps.values()):
        raise UserError("The model to compare against gives scores that are not finite. Check its weights and dtype.")
    rewarded = _rewarded(split, scored.after, old_logps, new_logps)
    finite = bool(np.isfinite(rewarded.reward).all())
    evidence["held_out"] = {
        "rows": len(scored.after),
        "total_rows": len(shared.after),
        "prompts": len(np.unique(rewarded.group)),
        "finite": finite,
        "digest": xxhash.xxh3_64_hexdigest(np.unique(rewarded.group).tobytes()),  # of the prompts
    }
    if finite:
        evidence["ranking"] = ranking.summarize(rewarded)
    if not (old and new):
        return evidence

    prompts = [split.example(i).prompt for i in prompted.after]
    desirable = rewarded.length[rewarded.desirable]
    evidence["replies"] = replies.summarize(old, new) | {
        "prompts": len(prompts),
        "max_new_tokens": options.max_new_tokens,
        "desirable_tokens": float(np.median(desirable if len(desirable) else rewarded.length)),
        "end_logp_change": None,
    }
    evidence["samples"] = [
        {"prompt": prompt_text(prompt), "before": _sample(first), "after": _sample(second)}
        for prompt, first, second in zip(prompts[:MAX_SAMPLES], old, new, strict=False)
    ]
    if finite and not any(reply.stopped for reply in new):
        with noting("The check of the end token", evidence["problems"]):
            evidence["replies"]["end_logp_change"] = _end_change(before, after, shared, device)
    if options.judge:
        with noting("The judge", evidence["problems"]):
            gc.collect()
            judge = Judge(options.judge, options.judge_label, device)
            old_scores, new_scores = (judge.scores(prompts, [reply.text for reply in side]) for side in (old, new))
            win_rate = stats.win_rate(new_scores, old_scores)
            evidence["judge"] = {"model": judge_name(options.judge), "label": judge.label, "win_rate": win_rate}
            for sample, first, second in zip(evidence["samples"], old_scores, new_scores, strict=False):
                sample["before"]["judge"], sample["after"]["judge"] = first, second
    return evidence


def _run(
    side: Compared,
    scored: np.ndarray,
    prompted: np.ndarray,
    options: Options,
    device: torch.device,
    problems: list[str],
) -> tuple[LogpsBySide, list[sampling.Reply]]:
    """One model's log-probs and replies. It is loaded only if needed, and gone on return."""
    generated = []
    model = _load(side, device) if side.logps is None else None
    logps = logps_of(side, scored, device, model)
    if len(prompted) and not problems:
        with noting("Generation", problems):
            prompts = [side.split[i].prompt for i in prompted]
            model = _load(side, device) if model is None else model
            generated = sampling.generate(model, side.tokenizer, prompts, options.max_new_tokens)
    return logps, generated


def logps_of(side: Compared, scored: np.ndarray, device: torch.device, model: nn.Module | None = None) -> LogpsBySide:
    """Return a model's log-probs of the rows `scored`. It is loaded, unless it is given or validation has them."""
    if side.logps is not None:
        return {name: logp[scored] for name, logp in side.logps.items()}
    if model is None:
        model = _load(side, device)
    rows = [side.split[i] for i in scored]
    names: list[Side] = ["reply"] if rows[0].rejected is None else ["reply", "rejected"]
    values = _score(model, ((row.prompt, row.side(name)) for row in rows for name in names))
    return dict(zip(names, values.reshape(len(rows), -1).T, strict=True))


def _rewarded(
    split: Split | JoinedSplits, rows: np.ndarray, before: LogpsBySide, after: LogpsBySide
) -> ranking.Rewarded:
    texts = [split.example(i).completions for i in rows]
    return ranking.Rewarded(
        reward=np.concatenate([after[name].astype(np.float64) - before[name] for name in after]),
        length=np.array([split[i].side(name).scored.sum() for name in after for i in rows]),
        desirable=np.concatenate([split.desirable[rows] & (name == "reply") for name in after]),
        group=np.tile(split.group[rows], len(after)),
        paired="rejected" in after,
        characters=np.array([len(prompt_text(row[name == "rejected"])) for name in after for row in texts]),
    )


def _end_change(before: Compared, after: Compared, shared: Shared, device: torch.device) -> stats.Estimate | None:
    """How the end token's log-prob moved where desirable replies end.

    When no reply stops within the limit, this tells a model that takes longer from one that has forgotten how.
    """

    def ending(side: Compared, index: int) -> Request | None:
        row = side.split[index]
        ids, scored = row.reply
        last = np.flatnonzero(scored)[-1]
        whole = ids[last] in side.tokenizer.added_tokens_decoder  # a reply that was cut has no end token
        return (row.prompt, Completion(ids, np.arange(len(ids)) == last)) if row.desirable and whole else None

    endings = ((ending(before, i), ending(after, j), after.split.group[j]) for i, j in zip(*shared, strict=True))
    found = list(islice((each for each in endings if each[0] and each[1]), END_ROWS))
    if not found:
        return None
    old, new, group = zip(*found, strict=True)
    return stats.mean(_score(_load(after, device), new) - _score(_load(before, device), old), np.array(group))


def _load(side: Compared, device: torch.device) -> nn.Module:
    gc.collect()  # hooks make reference cycles, which would keep the last model's weights alive
    model = side.load().eval()
    return model if getattr(model, "is_quantized", False) else model.to(device)


@torch.no_grad()
def _score(model: nn.Module, requests: Iterable[Request]) -> np.ndarray:
    scorer = Scorer.choose(model)
    return torch.cat([scorer.logps(model, batch) for batch in pack(requests, SCORING_TOKENS, pieces_of)]).cpu().numpy()


def _shared_rows(before: Split | JoinedSplits, after: Split | JoinedSplits) -> Shared:
    """The rows that both splits kept."""
    if before is after:
        return Shared(np.arange(len(after)), np.arange(len(after)))

    def key(split: Split | JoinedSplits, index: int) -> str:
        return json.dumps(split.example(index).as_chat())

    known = {key(before, i): i for i in range(len(before))}
    shared = [(known[text], i) for i in range(len(after)) if (text := key(after, i)) in known]
    if not shared:
        raise UserError("No held-out row fits both models. Raise data.max_length.")
    return Shared(*np.array(shared).T)


def shuffle_prompts(group: np.ndarray) -> np.ndarray:
    """A fixed random order of the rows in which those of one prompt stay together."""
    distinct, member = np.unique(group, return_inverse=True)
    return np.argsort(np.random.default_rng(0).permutation(len(distinct))[member], kind="stable")


def _sample(reply: sampling.Reply) -> dict[str, Any]:
    return {"text": reply.text, "stopped": reply.stopped}


@contextmanager
def noting(part: str, problems: list[str]) -> Iterator[None]:
    """An optional part that fails leaves the rest of the report standing."""
    try:
        yield
    except Exception as error:
        problems.append(f"{part} failed, and is left out: {describe(error)}")


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
