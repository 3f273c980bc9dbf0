"""What the starting model makes of some replies: its hidden states, its surprise, and which ones are strange."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lit_align._core.batch import Completion, Prompt, Request, pieces_of
from lit_align._core.errors import UserError
from lit_align._core.packing import pack
from lit_align._scoring import Scorer

PASS_TOKENS = 2048
PROMPT_TAIL = 32  # a prompt is known by its last tokens, which have seen the rest
USUAL = 0.95  # the share of the starting model's own replies, and of the liked ones, that set the limit of surprise
RUN = 3  # tokens


class Impression(NamedTuple):
    """One reply behind its prompt, as the starting model sees it."""

    prompt: np.ndarray  # hidden states: of the prompt's last token, and the mean of those before
    reply: np.ndarray  # the mean over the reply
    ids: np.ndarray  # the reply's scored tokens
    surprise: np.ndarray  # the negative log-probability of each


def request_of(prompt: Prompt | None, ids: list[int]) -> Request:
    """Return a generated reply as something to read."""
    assert prompt is not None
    return prompt, Completion(np.array(ids, np.int64), np.ones(len(ids), bool))


@torch.no_grad()
def read(model: Any, requests: Sequence[Request]) -> list[Impression]:
    """Return the impression of each request. Equal requests are read once."""
    keys = [(prompt.key, reply.ids.tobytes(), reply.scored.tobytes()) for prompt, reply in requests]
    distinct = sorted(dict(zip(keys, requests, strict=True)).items(), key=lambda item: item[0])
    config = model.config.get_text_config()
    depth, positions = config.num_hidden_layers, getattr(config, "max_position_embeddings", None) or sys.maxsize
    layers = sorted({0, depth // 2, 3 * depth // 4, depth})
    scorer, found = Scorer.choose(model), {}
    for batch in pack(distinct, PASS_TOKENS, lambda item: pieces_of(_with_tail(item[1], positions))):
        widened = [_with_tail(request, positions) for _, request in batch]
        [result] = scorer.passes(model, widened, (), output_hidden_states=layers)
        if not result.logps.isfinite().all():
            raise UserError("The starting model gives scores that are not finite. Check its weights and dtype.")
        # A few tokens have states of a far greater norm, and would drown the others.
        normed = [F.layer_norm(result.states[layer].float(), result.states[layer].shape[1:]) for layer in layers]
        counts = [int(reply.scored.sum()) for _, reply in widened]
        states = torch.cat([each.cpu() for each in normed], 1).split(counts)
        for (key, (_, reply)), own, logps in zip(
            batch, states, torch.cat(result.by_token).cpu().split(counts), strict=True
        ):
            ids = reply.ids[reply.scored]
            start = len(own) - len(ids)  # the prompt's last token, which predicts the reply's first
            of_prompt = torch.cat([own[start], own[: start + 1].mean(0)])
            found[key] = Impression(of_prompt.numpy(), own[start:].mean(0).numpy(), ids, -logps[start:].numpy())
    return [found[key] for key in keys]


def _with_tail(request: Request, positions: int) -> Request:
    """Return the request with its prompt's last text tokens scored too, since a pass gives only scored states."""
    prompt, reply = request
    if not prompt.images:  # a prompt that left no room for its reply was answered without its start
        prompt = Prompt(prompt.ids[-max(positions - len(reply.ids), 1) :])
    after_images = np.flatnonzero(prompt.ids < 0).max(initial=-1) + 1
    cut = min(max(len(prompt) - PROMPT_TAIL, after_images + 1), len(prompt))
    tail = prompt.ids[cut:]
    longer = Completion(np.concatenate([tail, reply.ids]), np.concatenate([np.ones(len(tail), bool), reply.scored]))
    return Prompt(prompt.ids[:cut], prompt.images), longer


def are_strange(seen: Sequence[Impression], own: Sequence[Impression], liked: Sequence[Impression]) -> np.ndarray:
    """Return which replies hold a token that surprises the starting model more than its `own` and `liked` ones do.

    A rater is blind to such replies, as to garbled ones. A token is excused where a liked reply has it behind the same
    two tokens: users may like what the model finds rare.
    """
    limit = max(np.quantile([each.surprise.max() for each in known], USUAL) for known in (own, liked) if known)
    suspects = [set(_runs(each, each.surprise > limit)) for each in seen]
    unexcused = set().union(*suspects)
    for each in liked:
        unexcused.difference_update(_runs(each, np.ones(len(each.ids), bool)))
    return np.array([not unexcused.isdisjoint(runs) for runs in suspects])


def _runs(impression: Impression, wanted: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Yield the run of tokens that ends on each wanted one."""
    ids = [-1] * (RUN - 1) + impression.ids.tolist()
    return (tuple(ids[at : at + RUN]) for at in np.flatnonzero(wanted))
