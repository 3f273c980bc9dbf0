"""The reference's scores: from its memory, its cache or its model, whichever has them first."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lit_align._checkpoint.format import StoredScores
from lit_align._checkpoint.upgrade import scores_in_table
from lit_align._core import disk
from lit_align._core.batch import Batch, PreparedData, Request, Rows, Side
from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._core.ranks import gather_ranks
from lit_align._core.secrets import without_secrets
from lit_align._models import sharding, vocabulary
from lit_align._models.load import is_name, load_config
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings
from lit_align._reference.cache import ScoreCache
from lit_align._reference.frozen_model import FrozenModel
from lit_align._reference.memory import ScoreMemory, key_of
from lit_align._reference.watch import WeightWatch
from lit_align._scoring import Scorer


class Reference:
    """A module's reference, with the scores that it has given. They outlive a run, and go into checkpoints."""

    def __init__(self, settings: ModelSettings, sides: Sequence[Side], *, needed: bool) -> None:
        self.needed = needed
        self.caches = needed and settings.cache_reference
        self._settings = settings
        self._sides = sides
        self._memory = ScoreMemory("")
        self._cache: ScoreCache | None = None  # from `needs_model` until it is filled
        self._loaded: dict[str, StoredScores] = {}  # a checkpoint's, until the run starts
        self._fingerprint = ""
        self._placement = Placement()
        self.frozen = FrozenModel(None, inside_policy=False)
        self._scorer = Scorer(self._placement.device)
        self._watch: WeightWatch | None = None  # of the second model, once a run has started
        self.changed = False  # the user's code has written to the second model, so its source cannot restore it

    @property
    def inside_policy(self) -> bool:
        """Whether the reference is the policy with its adapter switched."""
        return self.needed and self._settings.reference is None and self._settings.adapted

    def prepare(self, placement: Placement, fingerprint: str) -> None:
        """Take the placement of the next run, and the fingerprint of the reference's weights."""
        self.notice_changes()  # since the last run's last batch
        self._watch = None
        self._placement = placement
        self._fingerprint = fingerprint
        if self.needed and (name := hash_of(self._rests_on())) != self._memory.name:
            self._memory = ScoreMemory(name)

    def needs_model(self, splits: Sequence[Rows]) -> bool:
        """Return whether the run needs a second model. It does not if the cache holds the scores of all its splits."""
        self._cache = None
        if self.caches and splits:
            self._cache = ScoreCache(self._memory, splits, self._sides, self._placement)
            if len(self._cache.missing(by_token=False)):
                disk.prepare_to_write("reference")  # now, and not after the models have loaded
            if not len(self._cache.missing(by_token=True)):
                return False
        return self.needed and not self.inside_policy

    def start(self, policy: nn.Module, second: nn.Module | None, scorer: Scorer, data: PreparedData | None) -> None:
        """Score with these models from now on. They must be where they will run."""
        budget = data.max_tokens if data and "partner" in self._sides else None
        model, sharded = policy if self.inside_policy else second, self._placement.sharded
        self.frozen = FrozenModel(model, inside_policy=self.inside_policy, sharded=sharded, budget=budget)
        self._scorer = scorer
        if second is not None:
            self._watch = WeightWatch(second, self._placement.world_size if sharded else 1)
        self._take_loaded(data.splits.values() if data else ())
        self._memory.move_to(scorer.device)

    def notice_changes(self) -> None:
        """Forget the remembered scores if the second model's weights have changed. All ranks call this together."""
        if self._watch and self._watch.changed():
            self.note_own_weights()
            self.forget_scores()

    def forget_scores(self) -> None:
        """Drop the remembered scores."""
        self._memory = ScoreMemory(self._memory.name)

    def note_own_weights(self) -> None:
        """Note that the second model differs from its source, so that checkpoints must hold it."""
        self.changed = True

    def logps(self, batch: Batch, requests: Sequence[Request], *, by_token: bool) -> list[Tensor]:
        """Return the log-probs of each request's scored tokens. A row of a prepared split is scored only once.

        Without `by_token`, their sum may stand in for them.
        """
        if batch.micro_step is None:
            return self._score(requests)
        keys = [key_of(*request) for request in requests]
        lacking = {}
        for key, (_, reply) in zip(keys, requests, strict=True):
            tokens = int(reply.scored.sum())
            if not self._memory.knows(key, tokens if by_token else 1):
                lacking[key] = tokens
        by_rank = gather_ranks(lacking, len(batch.micro_step.rows_by_rank))
        self._memory.learn(by_rank, batch.rank, dict(zip(keys, requests, strict=True)), self._score)
        return self._memory.values(keys)

    def fill_cache(
        self, data: PreparedData, splits: list[Rows], between: Callable[[], None], *, by_token: bool, quiet: bool
    ) -> None:
        """Score and store what is not known. A checkpoint may have brought scores since `needs_model`."""
        cache, self._cache = self._cache, None
        if cache is None or cache.splits != splits:
            cache = ScoreCache(self._memory, splits, self._sides, self._placement)
        cache.fill(self._score_and_forget, data, between, by_token=by_token, quiet=quiet)

    def free(self, *, inside_step: bool) -> None:
        """Give back the second model's memory."""
        if self.frozen.model is None or self.inside_policy:
            return
        is_ours = self._settings.reference is None or is_name(self._settings.reference)
        # Inside a step, ZeRO-3 has noted these calls and will prefetch the same weights next time.
        if is_ours and not (inside_step and self._placement.zero3):
            sharding.release(self.frozen.model)
        self.frozen = FrozenModel(None, inside_policy=False)
        self._watch = None

    def state_dict(self) -> dict[str, StoredScores]:
        """Return the scores for a checkpoint, so that a resumed run neither scores again nor rounds differently."""
        return {self._memory.name: self._memory.stored()} | self._loaded

    def load_state_dict(self, state: dict[str, StoredScores]) -> None:
        self._loaded = dict(state)

    def _take_loaded(self, splits: Iterable[Rows]) -> None:
        """Remember those of a checkpoint's scores that this reference gave."""
        loaded, self._loaded = self._loaded, {}
        if stored := loaded.get(self._memory.name):
            self._memory.restore(stored)
        for split in splits if loaded else ():
            found = scores_in_table(loaded, self._rests_on(), split, self._sides)
            by_key = {key: value for request, value in found if not self._memory.knows(key := key_of(*request))}
            self._memory.add(dict.fromkeys(by_key, 1), torch.tensor(list(by_key.values())))

    def _score(self, requests: Sequence[Request]) -> list[Tensor]:
        return self.frozen.logps(self._scorer, requests)

    def _score_and_forget(self, requests: Sequence[Request]) -> list[Tensor]:
        logps = self._score(requests)
        self.forget_images()
        return logps

    def forget_images(self) -> None:
        """Let go of the features of the images that were scored."""
        if self._scorer.features:
            self._scorer.features.forget()

    @cached_property
    def _grown_to(self) -> int | None:
        """The size that the tokenizer makes the reference's vocabulary grow to. New rows change every score."""
        settings = self._settings
        with suppress(UserError):  # a user's own loader needs no tokenizer
            config = load_config(settings.reference_source, **settings.reference_kwargs)
            return vocabulary.rows_needed(settings.loaded_tokenizer, config)
        return None

    def _rests_on(self) -> list[Any]:
        """Return all that decides a reply's score, beside its tokens."""
        settings, placement = self._settings, self._placement
        options = {key: value for key, value in without_secrets(settings.given_kwargs).items() if key != "cache_dir"}
        if self._grown_to:
            options["vocab_size"] = self._grown_to
        if settings.processor_kwargs:
            options["processor_kwargs"] = settings.processor_kwargs
        if settings.quantize == "8bit":
            options["llm_int8_threshold"] = 0.0
        weights = placement.weight_dtype(frozen_base=self.inside_policy)
        return [self._fingerprint, placement.precision, weights, settings.quantize, options]
