"""One of the two models that a report compares."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from lit_align._core.batch import BatchSpec, Completion, Prompt, Request, Side, pieces_of
from lit_align._core.packing import pack
from lit_align._generation import sampling, workers
from lit_align._report.held_out import HeldOut
from lit_align._scoring import Scorer

SCORING_TOKENS = 4096  # in one forward pass

LogpsBySide = dict[Side, np.ndarray]  # one value a row, of its `reply`, and in a pair also of the `rejected` one


@dataclass
class Contender:
    """The model before, or the model after. It is loaded when it is first needed, and stays until `unload`."""

    name: str  # for progress lines
    load: Callable[[], nn.Module]
    spec: BatchSpec  # its tokenizer, and how its chat template is filled in
    split: HeldOut | None  # the held-out data in this model's tokens
    validated: LogpsBySide | None = None  # of the whole split, where validation has already scored it
    retained: HeldOut | None = None  # `report.retain`, likewise in its tokens
    elsewhere: Sequence[workers.Loader] = ()  # for each other device that may generate
    _model: nn.Module | None = field(default=None, init=False)

    def model(self) -> nn.Module:
        if self._model is None:
            self._model = self.load().eval()
        return self._model

    def unload(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()  # hooks make reference cycles, which would keep the weights alive

    def held_out_logps(self, rows: np.ndarray) -> LogpsBySide:
        """Return the log-probs of some held-out rows."""
        if self.validated is not None:
            return {name: logp[rows] for name, logp in self.validated.items()}
        assert self.split is not None
        return self.logps(self.split, rows)

    def logps(self, split: HeldOut, rows: np.ndarray) -> LogpsBySide:
        """Return the log-probs of some rows of a split."""
        self._say(f"scoring {len(rows):,} rows")
        by_prompt = np.argsort(split.group[rows], kind="stable")
        chosen = [split[index] for index in rows[by_prompt]]
        sides: list[Side] = ["reply"] if chosen[0].rejected is None else ["reply", "rejected"]
        values = self.score((row.prompt, row.side(side)) for row in chosen for side in sides)
        return dict(zip(sides, values.reshape(len(chosen), -1)[np.argsort(by_prompt)].T, strict=True))

    def end_logps(self, rows: np.ndarray) -> np.ndarray:
        """Return the log-prob of the last token of some held-out replies, or NaN where that is no end token."""
        assert self.split is not None
        chosen = [self.split[index] for index in rows]
        last = [np.arange(len(row.reply.ids)) == np.flatnonzero(row.reply.scored)[-1] for row in chosen]
        endings = [(row.prompt, Completion(row.reply.ids, mask)) for row, mask in zip(chosen, last, strict=True)]
        is_end = [ending.ids[ending.scored][0] in self.spec.tokenizer.added_tokens_decoder for _, ending in endings]
        return np.where(is_end, self.score(endings), np.nan)

    @torch.no_grad()
    def score(self, requests: Iterable[Request]) -> np.ndarray:
        """Return the log-prob of each request."""
        model = self.model()
        scorer = Scorer.choose(model)
        logps = [scorer.logps(model, batch) for batch in pack(requests, SCORING_TOKENS, pieces_of)]
        return torch.cat(logps).cpu().numpy()

    def generate(
        self, prompts: Sequence[Prompt], max_new_tokens: int, randomness: sampling.Randomness | None
    ) -> list[sampling.Reply]:
        """Return a reply to each prompt."""
        self._say(f"generating {len(prompts):,} replies of up to {max_new_tokens:,} tokens")
        return workers.generate(self.model(), self.elsewhere, self.spec.tokenizer, prompts, max_new_tokens, randomness)

    def _say(self, what: str) -> None:
        print(f"For the report, {self.name}: {what}", flush=True)
