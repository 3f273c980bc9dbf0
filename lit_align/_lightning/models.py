"""Loads the policy and its reference, and places them for a run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.distributed.tensor import DTensor

from lit_align._checkpoint import reading
from lit_align._checkpoint.format import KEY
from lit_align._checkpoint.reading import accept_stored_names, load_weights, matched
from lit_align._core.batch import PreparedData, Rows, Side
from lit_align._core.errors import UserError
from lit_align._core.ranks import from_first_rank
from lit_align._export.config_files import ModelSource
from lit_align._export.rounding import HALF, rounded, trained_weights
from lit_align._export.run_record import config_hash
from lit_align._lightning.scoring import Scoring
from lit_align._lightning.served import ServedWeights
from lit_align._models import lora_checks, precision, sharding
from lit_align._models.build import build_policy, build_reference
from lit_align._models.fingerprint import fingerprint, model_files
from lit_align._models.inference import copy_for_inference, load_for_inference, whole_tower
from lit_align._models.load import is_name, uncompiled
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings
from lit_align._reference.frozen_model import FrozenModel
from lit_align._reference.reference import Reference
from lit_align._scoring import Scorer
from lit_align._scoring.features import Features


class Models:
    """Loads a module's two models, and knows what they started as. The module registers them as its submodules."""

    def __init__(self, settings: ModelSettings, sides: tuple[Side, ...], *, needs_reference: bool) -> None:
        self.settings = settings
        self.sides = sides
        self.reference = Reference(settings, sides, needed=needs_reference)
        self.placement = Placement()
        self.fingerprints: dict[str, str] = {}  # of the starting policy and the reference
        self.loaded_for: list[str] = []  # the fingerprints of the splits that decided if a second model is needed
        self._loaded_as: Placement | None = None
        self._checkpoint: tuple[Path, bool | None] | None = None  # to take the weights from, and its `weights_only`
        self._untouched = False  # the policy was loaded for this run, and no weights were put into it
        self._from_checkpoint = False  # at some time, a checkpoint's weights were put into the policy
        self._served: ServedWeights | None = None  # during an evaluation
        self.config_hash: str | None = None  # of the starting policy's config.json

    def download(self, placement: Placement) -> None:
        """Fetch the files of both models, and those that an export will copy."""
        settings = self.settings
        settings.check(placement)
        if is_name(settings.policy):
            model_files(settings.policy, settings.model_kwargs)
            for name, options in filter(None, [(settings.policy, settings.model_kwargs), settings.base]):
                ModelSource(str(name), options).fetch(has_towers=settings.has_towers and not settings.adapted)
        if is_name(settings.reference):
            model_files(settings.reference, settings.reference_kwargs)

    def expect_checkpoint(self, path: Path, weights_only: bool | None, *, take_weights: bool) -> None:
        """Pin a checkpoint's Hub commits, and with `take_weights` load its weights, whichever strategy wrote them."""
        self.settings.commits.by_name.update(reading.read_metadata(path, weights_only)[KEY]["commits"])
        if take_weights:
            self._checkpoint = (path, weights_only)

    def note_loaded_weights(self) -> None:
        """Note that the policy no longer has the weights that it started with."""
        self._untouched = False
        self._from_checkpoint = True

    def note_possible_changes(self) -> None:
        """Note that a loaded policy may change unseen, and free the rounded weights that would then be out of date."""
        self._untouched = False
        self._served = None

    def as_served(self, policy: nn.Module, *, trained: bool) -> AbstractContextManager[None]:
        """Give the policy its export's weights for one pass. An untrained one stays equal to its reference."""
        if not (trained or self._from_checkpoint):
            return nullcontext()
        self._served = self._served or ServedWeights(policy, self.placement.compute_dtype)
        return self._served.applied()

    def prepare(self, placement: Placement) -> None:
        """Take the placement of the next run, or refuse one that the loaded models cannot honour."""
        settings, before = self.settings, self.placement
        settings.check(placement)
        moves = (before.kind, before.world_size) != (placement.kind, placement.world_size)
        if self._loaded_as and before.sharded and moves:
            raise UserError(
                f"This module is sharded by {before.kind} over {before.world_size} devices, and runs under nothing "
                "else. Load it again, from a checkpoint or an export."
            )
        self.placement = placement
        if not self._loaded_as:
            start = _fingerprint(settings.policy, settings.model_kwargs, placement)
            self.fingerprints = {"policy": start, "reference": start}
            self.config_hash = config_hash(settings)
            if settings.reference is not None and self.reference.needed:
                self.fingerprints["reference"] = _fingerprint(settings.reference, settings.reference_kwargs, placement)
        self.reference.prepare(placement, self.fingerprints["reference"])

    def load(
        self, policy: nn.Module | None, second: nn.Module | None, splits: Sequence[Rows]
    ) -> tuple[nn.Module, nn.Module | None]:
        """Return the policy and the second model, if the run needs one. Those that are given are only placed."""
        self.loaded_for = [split.fingerprint for split in splits]
        if self.reference.needs_model(splits) and second is None:
            second = self._load_reference()
        if second is not None:
            self._place(second)
        if policy is None:
            policy = self._load_policy()
        self._place(policy)
        return policy, second

    def _load_reference(self) -> nn.Module:
        settings = self.settings
        if self._loaded_as:  # in an earlier run, after which its source may have changed
            if settings.reference_source is settings.policy and not is_name(settings.policy):
                raise UserError("New data needs the reference, which cache_reference has freed. Pass `reference`.")
            self._require_unchanged("reference", settings.reference_source, settings.reference_kwargs, self.placement)
        return build_reference(settings, self.placement)

    def _load_policy(self) -> nn.Module:
        policy = build_policy(self.settings, self.placement, holds_reference=self.reference.inside_policy, trains=True)
        policy.register_load_state_dict_pre_hook(accept_stored_names)
        self._loaded_as = self.placement
        self._untouched = True
        if self._checkpoint:
            self.note_loaded_weights()
            reading.check_models(reading.read_metadata(*self._checkpoint)[KEY], self.settings, self.fingerprints)
            readers = matched(policy, reading.read_policy(*self._checkpoint))
            load_weights(policy, readers)
            for name, weight in trained_weights(policy).items():
                if weight.dtype in HALF and name in readers:
                    sharding.copy_into(weight, rounded(name, readers[name](), weight.dtype))
        return policy

    def _place(self, model: nn.Module) -> None:
        """Shard a model for FSDP2, or ready it for ZeRO-3, whenever it was loaded. Other strategies need nothing."""
        placement = self.placement
        if not placement.sharded and self._loaded_as not in (None, placement):
            self._restore_precision(model)
        if placement.zero3:
            sharding.zero3_declare_reads(model)
        if placement.fsdp and not any(isinstance(weight, DTensor) for weight in model.parameters()):
            if self._loaded_as not in (None, placement):
                precision.cast(model, placement.weight_dtype(frozen_base=False))
            sharding.fsdp_shard(model, placement.device, placement.compute_dtype)

    def _restore_precision(self, model: nn.Module) -> None:
        """Undo the half precision of an earlier run, in which this run's updates would be lost."""
        if self.settings.adapted:
            precision.upcast_trained(model, self.placement)
            precision.join_saved_modules(model)
        elif self.placement.weight_dtype(frozen_base=False) == torch.float32:
            precision.cast(model, torch.float32)

    def _require_unchanged(self, role: str, source: Any, model_kwargs: dict[str, Any], placement: Placement) -> None:
        if is_name(source) and _fingerprint(source, model_kwargs, placement) != self.fingerprints[role]:
            raise UserError(f"The {role} '{source}' has changed since this module started from it. Restore it.")

    def start(
        self, policy: nn.Module, second: nn.Module | None, device: torch.device, data: PreparedData | None
    ) -> Scoring:
        """Choose the scoring paths, and return what scores with them."""
        self._check_lora(uncompiled(policy))
        settings = self.settings
        scorer = self._scorer(policy, settings.policy, settings.model_kwargs, device)
        reference_scorer = scorer  # the tower is frozen, so the policy's is that of its own copy too
        if second is not None and settings.reference is not None:
            reference_scorer = self._scorer(second, settings.reference, settings.reference_kwargs, device)
        for warning in {scorer.warning, reference_scorer.warning} - {None}:
            rank_zero_warn(str(warning))
        self.reference.start(policy, second, reference_scorer, data)
        scoring = Scoring(policy, scorer, self.reference, self.sides, self.placement)
        if self.placement.fitting and self._untouched and settings.reference is None:
            scoring.require_equal_start()
        return scoring

    def _scorer(self, model: nn.Module, source: Any, model_kwargs: dict[str, Any], device: torch.device) -> Scorer:
        """Return what scores a model. A sharded tower would make ranks without an image wait for each other."""
        whole = partial(whole_tower, source, model_kwargs, device, self.placement.compute_dtype)
        features = Features(whole if self.placement.sharded else lambda: model, device)
        return replace(Scorer.choose(model, device, self.placement.world_size), features=features)

    def _check_lora(self, policy: nn.Module) -> None:
        """Refuse an adapter that is not what its settings say. A stored run goes on with the adapter that it has."""
        if self._from_checkpoint:
            return
        if self.reference.inside_policy and self.placement.fitting and not self.reference.caches:
            lora_checks.check_base_frozen(policy)
        if self.settings.lora is None:
            return
        if self.settings.starts_from_adapter:
            lora_checks.check_same(policy, self.settings.lora)
        else:
            lora_checks.check_targets(policy, self.settings.lora)

    def whole_start(self, policy: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """Return a whole copy of the model that the policy started as, for use in one process."""
        settings = self.settings
        if is_name(settings.policy):
            source, options = settings.policy, settings.model_kwargs
            self._require_unchanged("policy", source, options, Placement())
            return load_for_inference(source, settings.loaded_tokenizer, device, dtype, settings.quantize, options)
        if self.placement.sharded or not self.reference.inside_policy:
            raise UserError("The starting model was an object, and no whole copy of it is left. Give it by name.")
        with FrozenModel(policy, inside_policy=True).active() as model:
            return copy_for_inference(model, device, dtype)


def _fingerprint(source: Any, model_kwargs: dict[str, Any], placement: Placement) -> str:
    """Return a model's fingerprint on all ranks. Only the first reads its files."""
    found = fingerprint(source, model_kwargs) if placement.rank == 0 or not is_name(source) else ""
    return from_first_rank(found, placement.world_size)
