"""The policy and its reference, from their settings to a batch's log-probs."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lit_align._batch import Batch, PreparedData, Rows, Side
from lit_align._errors import UserError
from lit_align._models import checkpoint, lora_checks, precision, sharding, vocabulary
from lit_align._models.build import build_policy, build_reference
from lit_align._models.identity import fingerprint, model_files
from lit_align._models.load import is_name, load_model, uncompiled
from lit_align._models.placement import Placement
from lit_align._models.reference import FILLER, Reference
from lit_align._models.score_cache import ScoreCache
from lit_align._models.score_table import ScoreMemory, ScoreTable
from lit_align._models.settings import ModelSettings
from lit_align._scoring import Request, Scorer
from lit_align._scoring.scorer import probe
from lit_align._secrets import without_secrets
from lit_align._settings import plain
from lit_align._util import from_first_rank, on_all_ranks


class Running(NamedTuple):
    """The models where they run, each with the scoring path that proved itself there."""

    policy: nn.Module
    reference: Reference
    scorer: Scorer
    reference_scorer: Scorer
    splits: dict[str, Rows]  # by fingerprint


class Models:
    """Loads the policy and its reference, places them, and scores with them.

    The LightningModule registers both as its submodules, so that checkpoint keys stay the same. The order of calls is
    `prepare`, then `load_*` and `place` for each model, then `start`, then `score`.
    """

    def __init__(self, settings: ModelSettings, sides: tuple[Side, ...], *, needs_reference: bool) -> None:
        self.settings, self.sides, self.needs_reference = settings, sides, needs_reference
        self.caches = settings.cache_reference and needs_reference
        self.inside_policy = False  # the reference is the policy with its adapter switched
        self.placement = Placement()
        self.fingerprints: dict[str, str] = {}
        self.memory = ScoreMemory(sides)
        self.running: Running | None = None
        self.weights_from: tuple[Path, bool | None] | None = None  # a checkpoint to evaluate, and its `weights_only`
        self.untouched = False  # the policy was loaded for this run, and no weights were put into it
        self.from_checkpoint = False  # at some time, a checkpoint's weights were put into the policy
        self._loaded_as: Placement | None = None
        self._to_fill: dict[str, ScoreCache] = {}

    # Loading and placing

    def download(self, placement: Placement) -> None:
        settings = self.settings
        settings.check(placement)
        if is_name(settings.policy):
            model_files(settings.policy, settings.model_kwargs)
        if is_name(settings.reference):
            model_files(settings.reference, settings.reference_kwargs)

    def prepare(self, placement: Placement) -> None:
        """Take the placement of the next run, or refuse one that the loaded models cannot honour."""
        settings, before = self.settings, self.placement
        settings.check(placement)
        if (
            self._loaded_as
            and before.sharded
            and (before.kind, before.world_size) != (placement.kind, placement.world_size)
        ):
            raise UserError(
                f"This module is sharded by {before.kind} over {before.world_size} devices, and runs under nothing "
                "else. Load it again, from a checkpoint or an export."
            )
        self.placement, self.running, self.untouched = placement, None, False
        if not self._loaded_as:
            self.inside_policy = self.needs_reference and settings.reference is None and settings.adapted
            start = self._fingerprint(settings.policy, settings.model_kwargs)
            other = settings.reference is not None and self.needs_reference
            reference = self._fingerprint(settings.reference, settings.reference_kwargs) if other else start
            self.fingerprints = {"policy": start, "reference": reference}

    def wants_reference(self, splits: Sequence[Rows]) -> bool:
        """Whether this run needs a second model. It does not if the cache holds the scores of all its splits."""
        self._to_fill = {split.fingerprint: self._cache(split) for split in splits if self.caches}
        self._to_fill = {name: cache for name, cache in self._to_fill.items() if not cache.load()}
        cached = self.caches and bool(splits) and not self._to_fill
        return self.needs_reference and not self.inside_policy and not cached

    def load_reference(self) -> nn.Module:
        if self._loaded_as:  # in an earlier run, after which its source may have changed
            if self.settings.reference_source is self.settings.policy and not is_name(self.settings.policy):
                raise UserError("New data needs the reference, which cache_reference has freed. Pass `reference`.")
            self._check_reference(self.placement)
        return build_reference(self.settings, self.placement)

    def load_policy(self) -> nn.Module:
        policy = build_policy(self.settings, self.placement, holds_reference=self.inside_policy, trains=True)
        self._loaded_as, self.untouched = self.placement, self.weights_from is None
        if self.weights_from:
            self.from_checkpoint = True
            checkpoint.check_models(checkpoint.our_part(checkpoint.read_metadata(*self.weights_from)), self.identity())
            sharding.load_weights(policy, checkpoint.read_policy(*self.weights_from))
        return policy

    def place(self, model: nn.Module | None) -> nn.Module | None:
        """Shard a model for FSDP2, or ready it for ZeRO-3, whenever it was loaded. Other strategies need nothing."""
        placement = self.placement
        if model is not None and not placement.sharded and self._loaded_as not in (None, placement):
            self._restore_precision(model)
        if model is not None and placement.zero3:
            sharding.zero3_declare_reads(model)
        if model is not None and placement.fsdp and not sharding.is_fsdp_sharded(model):
            if self._loaded_as not in (None, placement):
                precision.cast(model, placement.weight_dtype(frozen_base=False))
            sharding.fsdp_shard(model, placement.device, placement.compute_dtype)
        return model

    def _restore_precision(self, model: nn.Module) -> None:
        """Undo the half precision of an earlier run, in which this run's updates would be lost."""
        if self.settings.adapted:
            precision.upcast_trained(model, self.placement)
            precision.join_saved_modules(model)
        elif self.placement.weight_dtype(frozen_base=False) == torch.float32:
            precision.cast(model, torch.float32)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with these models."""
        model = {"lora": plain(self.settings.lora), "quantize": self.settings.quantize}
        return {"fingerprints": self.fingerprints, "model": model}

    def _fingerprint(self, source: Any, model_kwargs: dict[str, Any], placement: Placement | None = None) -> str:
        placement = placement or self.placement
        found = fingerprint(source, model_kwargs) if placement.rank == 0 or not is_name(source) else ""
        return from_first_rank(found, placement.device, placement.world_size)

    def _check_reference(self, placement: Placement) -> None:
        source, kwargs = self.settings.reference_source, self.settings.reference_kwargs
        if is_name(source) and self._fingerprint(source, kwargs, placement) != self.fingerprints["reference"]:
            raise UserError(f"The reference '{source}' has changed since this module started from it. Restore it.")

    # Starting a run

    def start(
        self, policy: nn.Module, frozen: nn.Module | None, device: torch.device, data: PreparedData | None
    ) -> None:
        """Choose the scoring paths. The models must be where they will run."""
        self._check_lora(uncompiled(policy))
        scorer = reference_scorer = Scorer.choose(policy, device, self.placement.world_size)
        if frozen is not None and self.settings.reference is not None:
            reference_scorer = Scorer.choose(frozen, device, self.placement.world_size)
        for warning in {scorer.warning, reference_scorer.warning} - {None}:
            rank_zero_warn(str(warning))
        reference = self._reference(policy, frozen, data.max_tokens if data and "partner" in self.sides else None)
        splits = {split.fingerprint: split for split in data.splits.values()} if data else {}
        self.running = Running(policy, reference, scorer, reference_scorer, splits)

    def _check_lora(self, policy: nn.Module) -> None:
        """Refuse an adapter that is not what its settings say. A stored run goes on with the adapter that it has."""
        if self.from_checkpoint:
            return
        if self.inside_policy and self.placement.fitting and not self.caches:
            lora_checks.check_base_frozen(policy)
        if self.settings.lora is None:
            return
        if self.settings.starts_from_adapter:
            lora_checks.check_same(policy, self.settings.lora)
        else:
            lora_checks.check_targets(policy, self.settings.lora)

    def check_equal(self) -> None:
        """The default reference is the policy before step 1. If it is not, every reward is wrong."""
        assert self.running is not None
        policy, reference, scorer, *_ = self.running
        if self.settings.reference is not None or reference.model is None or not self.untouched:
            return
        with reference.active() as model:
            expected = scorer.logps(model, probe(model))
        holds = scorer.agree(policy, scorer.logps(policy, probe(policy)), expected) or not expected.isfinite().all()
        if not on_all_ranks(holds, scorer.device, self.placement.world_size):
            raise UserError(
                "Before step 1 the policy and its reference give different log-probs, so rewards would not start at "
                "0. Does the model have randomness other than dropout, or weights that its files do not hold?"
            )

    def fill_cache(self, data: PreparedData, between: Callable[[], None], *, quiet: bool) -> None:
        """A checkpoint may have brought scores, or other splits, since `wants_reference`."""
        for split in data.splits.values():
            cache = self._to_fill.pop(split.fingerprint, None)
            if cache is None and not self._table(split.fingerprint, len(split)).known.all():
                cache = None if (found := self._cache(split)).load() else found
            if cache is not None:
                self._table(split.fingerprint, len(split))  # takes in a checkpoint's scores
                cache.fill(self._score_reference, data, between, quiet=quiet)

    def free_reference(self, *, inside_step: bool) -> None:
        assert self.running is not None
        reference = self.running.reference
        if reference.model is not None and not self.inside_policy:
            ours = self.settings.reference is None or is_name(self.settings.reference)
            # Inside a step, ZeRO-3 has noted these calls and will prefetch the same weights next time.
            if ours and not (inside_step and self.placement.zero3):
                sharding.release(reference.model)
            reference.model = None

    @property
    def frozen_reference(self) -> nn.Module | None:
        """The second model of the run that has started, unless there is none or it was freed."""
        assert self.running is not None
        return None if self.inside_policy else self.running.reference.model

    # Scoring

    def score(self, batch: Batch) -> tuple[dict[Side, Tensor], dict[Side, Tensor], Tensor | None]:
        """The policy's log-probs, the reference's if there is one, and a mixture of experts' router loss."""
        assert self.running is not None
        requests = {side: [(row.prompt, row.side(side)) for row in batch.rows_for(side)] for side in self.sides}
        # The reference first, so that its memory is free again before the policy's activations pile up.
        ref_logps = self._reference_logps(batch, requests) if self.needs_reference else {}
        trained = [request for side in self.sides if side != "partner" for request in requests[side]]
        partners = requests.get("partner", [])
        main_requests = trained or [FILLER]
        fill_in = "partner" in self.sides and not partners and self.placement.sharded
        main, detached, router_loss = self.running.scorer.score(
            self.running.policy, main_requests, [(main_requests[0][0], FILLER[1])] if fill_in else partners
        )
        return _by_side(torch.cat([main[: len(trained)], detached[: len(partners)]]), requests), ref_logps, router_loss

    def _reference_logps(self, batch: Batch, requests: dict[Side, list[Request]]) -> dict[Side, Tensor]:
        assert self.running is not None
        if batch.place is None:
            return _by_side(self._score_reference(sum(requests.values(), [])), requests)
        table, split = (
            self._table(batch.place.fingerprint, batch.place.size),
            self.running.splits.get(batch.place.fingerprint),
        )
        return table.lookup(batch, split, self._score_reference, self.running.scorer.device)

    def _score_reference(self, requests: Sequence[Request]) -> Tensor:
        assert self.running is not None
        return self.running.reference.logps(self.running.reference_scorer, requests)

    def _table(self, data: str, size: int) -> ScoreTable:
        return self.memory.table(self._reference_identity(), data, size)

    def _cache(self, split: Rows) -> ScoreCache:
        return ScoreCache(self._table(split.fingerprint, len(split)), split, self._reference_identity(), self.placement)

    def _reference_identity(self) -> list[Any]:
        """All that decides the reference's score of a reply."""
        settings, weights = self.settings, self.placement.weight_dtype(frozen_base=self.inside_policy)
        options = {key: value for key, value in without_secrets(settings.model_kwargs).items() if key != "cache_dir"}
        if settings.quantize == "8bit":  # earlier releases scored with another threshold
            options["llm_int8_threshold"] = 0.0
        return [self.fingerprints["reference"], self.placement.precision, weights, settings.quantize, options]

    # For the report

    def whole_reference(self, policy: nn.Module, frozen: nn.Module | None, **loading: Any) -> nn.Module:
        """A whole copy of the reference, for use in one process. `loading` goes to `load_model`."""
        settings, reference = self.settings, self._reference(policy, frozen)
        if is_name(settings.reference_source):
            self._check_reference(Placement())
            options = loading | settings.reference_kwargs
            model = load_model(settings.reference_source, quantize=settings.quantize, **options)
            vocabulary.grow(model, settings.loaded_tokenizer)
            return model
        if self.placement.sharded or reference.model is None:
            raise UserError("The starting model was an object, and no whole copy of it is left. Give it by name.")
        with reference.active() as model:
            return copy.deepcopy(model)

    def _reference(self, policy: nn.Module, frozen: nn.Module | None, budget: int | None = None) -> Reference:
        model = policy if self.inside_policy else frozen
        return Reference(model, inside_policy=self.inside_policy, sharded=self.placement.sharded, budget=budget)


def _by_side(logps: Tensor, requests: dict[Side, list[Request]]) -> dict[Side, Tensor]:
    return dict(zip(requests, logps.split([len(part) for part in requests.values()]), strict=True))
