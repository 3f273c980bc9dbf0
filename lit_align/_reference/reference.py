"""The reference's scores: from its table, its cache or its model, whichever has them first."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lit_align._checkpoint.format import TableState
from lit_align._core.batch import Batch, PreparedData, Request, Rows, Side
from lit_align._core.errors import UserError
from lit_align._core.secrets import without_secrets
from lit_align._models import sharding, vocabulary
from lit_align._models.load import is_name, load_config
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings
from lit_align._reference.cache import ScoreCache
from lit_align._reference.frozen_model import FrozenModel
from lit_align._reference.table import ScoreMemory, ScoreTable
from lit_align._reference.watch import WeightWatch
from lit_align._scoring import Scorer


class Reference:
    """A module's reference, with the scores that it has given. They outlive a run, and go into checkpoints."""

    def __init__(self, settings: ModelSettings, sides: Sequence[Side], *, needed: bool) -> None:
        self.needed = needed
        self.caches = needed and settings.cache_reference
        self._settings = settings
        self._sides = sides
        self._memory = ScoreMemory(sides)
        self._placement = Placement()
        self._fingerprint = ""
        self._to_fill: dict[str, ScoreCache] = {}
        self._splits: dict[str, Rows] = {}  # by fingerprint
        self._frozen = FrozenModel(None, inside_policy=False)
        self._scorer = Scorer(self._placement.device)
        self._watch = WeightWatch(None)
        self.changed = False  # the user's code has written to the second model, so its source cannot restore it

    @property
    def inside_policy(self) -> bool:
        """Whether the reference is the policy with its adapter switched."""
        return self.needed and self._settings.reference is None and self._settings.adapted

    @property
    def frozen(self) -> FrozenModel:
        return self._frozen

    def prepare(self, placement: Placement, fingerprint: str) -> None:
        """Take the placement of the next run, and the fingerprint of the reference's weights."""
        self.notice_changes()  # since the last run's last batch
        self._watch = WeightWatch(None)
        self._placement = placement
        self._fingerprint = fingerprint

    def needs_model(self, splits: Sequence[Rows]) -> bool:
        """Return whether the run needs a second model. It does not if the cache holds the scores of all its splits."""
        caches = {split.fingerprint: self._cache(split) for split in splits if self.caches}
        self._to_fill = {name: cache for name, cache in caches.items() if not cache.load()}
        all_cached = bool(caches) and not self._to_fill
        return self.needed and not self.inside_policy and not all_cached

    def start(self, policy: nn.Module, second: nn.Module | None, scorer: Scorer, data: PreparedData | None) -> None:
        """Score with these models from now on. They must be where they will run."""
        budget = data.max_tokens if data and "partner" in self._sides else None
        self._frozen = self.in_models(policy, second, budget)
        self._scorer = scorer
        self._watch = WeightWatch(None if self.inside_policy else second, self._placement)
        self._splits = {split.fingerprint: split for split in data.splits.values()} if data else {}

    def in_models(self, policy: nn.Module, second: nn.Module | None, budget: int | None = None) -> FrozenModel:
        """Return the reference as it lies in a module's two models."""
        model = policy if self.inside_policy else second
        return FrozenModel(model, inside_policy=self.inside_policy, sharded=self._placement.sharded, budget=budget)

    def notice_changes(self) -> None:
        """Forget the remembered scores if the second model's weights have changed. All ranks call this together."""
        if self._watch.changed():
            self.note_own_weights()
            self._memory = ScoreMemory(self._sides)

    def note_own_weights(self) -> None:
        """Note that the second model differs from its source, so that checkpoints must hold it."""
        self.changed = True

    def logps(self, batch: Batch, requests: Mapping[Side, list[Request]]) -> dict[Side, Tensor]:
        """Return the log-probs of a batch's requests. A row of a prepared split is scored only once."""
        if not self.needed:
            return {}
        if batch.micro_step is None:
            return by_side(self._score([request for side in requests.values() for request in side]), requests)
        name = batch.micro_step.fingerprint
        table = self._table(name, batch.micro_step.size)
        return table.lookup(batch, self._splits.get(name), self._score, self._scorer.device)

    def fill_cache(self, data: PreparedData, between: Callable[[], None], *, quiet: bool) -> None:
        """Score and store what is not known. A checkpoint may have brought scores since `needs_model`."""
        for split in data.splits.values():
            table = self._table(split.fingerprint, len(split))
            cache = self._to_fill.pop(split.fingerprint, None)
            if cache is None:
                cache = self._cache(split)
                if table.known.all() or cache.load():
                    continue
            cache.fill(self._score_and_forget, data, between, quiet=quiet)

    def free(self, *, inside_step: bool) -> None:
        """Give back the second model's memory."""
        if self._frozen.model is None or self.inside_policy:
            return
        is_ours = self._settings.reference is None or is_name(self._settings.reference)
        # Inside a step, ZeRO-3 has noted these calls and will prefetch the same weights next time.
        if is_ours and not (inside_step and self._placement.zero3):
            sharding.release(self._frozen.model)
        self._frozen.forget()
        self._watch = WeightWatch(None)

    def state_dict(self) -> dict[str, TableState]:
        return self._memory.state_dict()

    def load_state_dict(self, state: dict[str, TableState]) -> None:
        self._memory.load_state_dict(state)

    def _score(self, requests: Sequence[Request]) -> Tensor:
        return self._frozen.logps(self._scorer, requests)

    def _score_and_forget(self, requests: Sequence[Request]) -> Tensor:
        logps = self._score(requests)
        self.forget_images()
        return logps

    def forget_images(self) -> None:
        """Let go of the features of the images that were scored."""
        if self._scorer.features:
            self._scorer.features.forget()

    def _table(self, fingerprint: str, size: int) -> ScoreTable:
        return self._memory.table(self._rests_on(), fingerprint, size)

    def _cache(self, split: Rows) -> ScoreCache:
        return ScoreCache(self._table(split.fingerprint, len(split)), split, self._rests_on(), self._placement)

    @cached_property
    def _grown_to(self) -> int | None:
        """The size that the tokenizer makes the reference's vocabulary grow to, if it does."""
        settings = self._settings
        with suppress(UserError):  # a user's own loader needs no tokenizer
            config = load_config(settings.reference_source, **settings.reference_kwargs)
            return vocabulary.rows_needed(settings.loaded_tokenizer, config)
        return None

    def _rests_on(self) -> list[Any]:
        """Return all that decides a reply's score, beside its tokens."""
        settings, placement = self._settings, self._placement
        options = {key: value for key, value in without_secrets(settings.given_kwargs).items() if key != "cache_dir"}
        if settings.quantize == "8bit":  # earlier releases scored with another threshold
            options["llm_int8_threshold"] = 0.0
        if self._grown_to:  # each new row takes a share of every token's probability
            options["vocab_size"] = self._grown_to
        if settings.processor_kwargs:
            options["processor_kwargs"] = settings.processor_kwargs
        weights = placement.weight_dtype(frozen_base=self.inside_policy)
        return [self._fingerprint, placement.precision, weights, settings.quantize, options]


def by_side(logps: Tensor, requests: Mapping[Side, list[Request]]) -> dict[Side, Tensor]:
    """Split the log-probs of all sides' requests into each side's."""
    return dict(zip(requests, logps.split([len(side) for side in requests.values()]), strict=True))
