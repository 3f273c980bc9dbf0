"""Writes a trained model as a Hugging Face folder. It leaves as it came: the same class, dtype, names and files."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_align._checkpoint import in_bucket, reading
from lit_align._checkpoint.reading import load_weights, matched
from lit_align._core.errors import UserError, shown
from lit_align._core.output import writing
from lit_align._core.patching import patched
from lit_align._export import config_files, output_folder, run_record, weight_files
from lit_align._export.config_files import ModelSource
from lit_align._export.merge import merged
from lit_align._export.model_card import add_verdict, card
from lit_align._export.rounding import checked_dtype
from lit_align._export.weight_files import Readers, State, readers_of
from lit_align._models import adapters, load, lora, sharding
from lit_align._models.build import build_policy
from lit_align._models.fingerprint import fingerprint, model_files
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings


@dataclass(frozen=True)
class Origin:
    """How the weights of an export were made."""

    settings: ModelSettings
    trained_with: dict[str, Any] | None  # for the model card; None if lit_align only merges or converts them
    record: dict[str, Any]  # as `run_record.record` gives it

    @property
    def compute_dtype(self) -> torch.dtype:
        return Placement(precision=self.record["precision"]).compute_dtype


def save(
    folder: str | os.PathLike,
    model: Any,
    placement: Placement,
    origin: Origin,
    *,
    readers: Readers | None = None,
    dtype: torch.dtype | str | None = None,
    merge: bool = False,
) -> None:
    """Write the folder on rank 0. Where the model is sharded, all ranks must call this together.

    `readers` are the weights, if they are not the model's own.
    """
    asked, model = checked_dtype(dtype), load.uncompiled(model)
    if merge and not _is_adapter(model):
        raise UserError("merge is for LoRA adapters, and this policy is a whole model.")
    if placement.rank > 0 and not placement.sharded:
        return
    # Whoever asks for float32 gets the weights that the optimizer held, and not their rounding in the forward pass.
    computed = torch.float32 if asked == torch.float32 else origin.compute_dtype
    merged_names: set[str] = set()
    if merge:
        if placement.sharded:
            model = _unsharded(model, origin.settings, placement)
        if placement.rank > 0:
            return
        placement = Placement()
        model, readers, merged_names = merged(model, computed)
    readers = readers or readers_of(model)
    if _is_adapter(model):
        readers = {name: readers[name] for name in lora.exported_names(model)}
    states = weight_files.layers(readers, lambda *_: torch.empty(0))
    try:
        if placement.rank == 0:
            written = asked or source_dtype(model, origin.settings)
            states = weight_files.layers(readers, weight_files.on_host(model, written, computed, merged_names))
            with writing(folder) as path:
                _write(path, model, states, origin, written)
    finally:
        for _ in states if placement.sharded else ():  # the ranks gather each weight together, even after a refusal
            pass


def _write(folder: Path, model: Any, states: Iterator[State], origin: Origin, dtype: torch.dtype) -> None:
    """Write everything beside `folder` first, so that a failure leaves what was there."""
    settings, adapter = origin.settings, _is_adapter(model)
    base = model.peft_config[model.active_adapter].base_model_name_or_path if adapter else None
    if base and shown(folder.resolve()) in (base, shown(Path(base).resolve())):
        raise UserError(f"Cannot save the adapter to {folder}: that holds the model it needs. Name another folder.")
    source, stops = _source(model, settings), None
    tokenizer = settings.loaded_tokenizer
    template = origin.record["chat_template"] or tokenizer.chat_template
    judged = {"precision": origin.record["precision"], "quantize": settings.quantize if adapter else None}
    judged["hold_out"] = (origin.trained_with or {}).get("hold_out")
    if origin.trained_with is None:  # the same model in another form
        judged["weeks"] = output_folder.weeks_of(settings.policy, settings.model_kwargs)
    with output_folder.filling(folder, judged) as staged, patched(tokenizer, "chat_template", template):
        if adapter:
            weight_files.write_adapter(staged, model, states)
        elif hasattr(model, "save_pretrained"):
            weight_files.write_model(staged, model, states, _published_weights(source))
        else:
            torch.save({name: value for state in states for name, value in state.items()}, staged / "pytorch_model.bin")
        if getattr(model, "generation_config", None) is not None:
            stops = config_files.write_generation_config(staged, model.generation_config, source, tokenizer)
        if not adapter and hasattr(model, "save_pretrained"):
            config_files.write_config(staged, model.config, source, str(dtype).removeprefix("torch."), stops)
        config_files.write_tokenizer(staged, tokenizer, _source(tokenizer, settings))
        config_files.write_processor(staged, source, settings.processor_kwargs, tokenizer)
        text = card(settings, origin.trained_with, model)
        (staged / output_folder.CARD).write_text(text, encoding="utf-8")


def _is_adapter(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def _source(loaded: Any, settings: ModelSettings) -> ModelSource:
    """Return where a model or tokenizer came from, at the revision that was asked for."""
    name = str(getattr(loaded, "name_or_path", None) or "")
    options = load.for_base(settings.model_kwargs)
    if load.is_name(settings.policy) and name == str(settings.policy):
        options = settings.model_kwargs
    elif settings.base and name == settings.base[0]:
        options = settings.base[1]
    return ModelSource(name, options)


def source_dtype(model: Any, settings: ModelSettings) -> torch.dtype:
    """Return the dtype in which a server loads the starting model. Without its files, the model's config says it."""
    from transformers.modeling_utils import get_state_dict_dtype, load_state_dict

    source = _source(model, settings)
    if source.find("config.json"):
        if stated := load.load_config(source.name, **source.model_kwargs).dtype:
            return stated
        if weights := model_files(source.name, source.model_kwargs)[1:]:  # after the config
            return get_state_dict_dtype(load_state_dict(weights[0], "meta"))
    return getattr(getattr(model, "config", None), "dtype", None) or torch.float32


def _published_weights(source: ModelSource) -> list[Path]:
    """Return the source's weight files, unless they are gone or quantized."""
    config = source.find("config.json")
    if config is None or b'"quantization_config"' in config.read_bytes():
        return []
    return [path for path in model_files(config.parent, {}) if path.suffix == ".safetensors"]


def _restore(settings: ModelSettings, trained: Readers | None, dtype: torch.dtype) -> tuple[Any, Readers]:
    """Return the policy, rebuilt in one plain process and in little memory, and its weights.

    `trained` are a checkpoint's, which are read one at a time, and `dtype` is what a quantized policy ran in. The
    starting model is loaded in the precision of its files, which maps them and does not copy them.
    """
    settings = replace(settings, compile=False, gradient_checkpointing=False, lora=settings.lora if trained else None)
    settings = replace(settings, given_kwargs={"dtype": dtype if settings.quantize else "auto"} | settings.given_kwargs)
    model: Any = build_policy(settings, Placement(), holds_reference=False)
    if not settings.adapted:
        readers = readers_of(model)
        newer = {readers[name]: read for name, read in matched(model, trained).items()} if trained else {}
        return model, {name: newer.get(read, read) for name, read in readers.items()}
    # What the adapter replaces may be more precise than the files of its model.
    tensors = sharding.tensors(model)
    stored = matched(model, {name: read for name, read in trained.items() if lora.START not in name}) if trained else {}
    # A checkpoint holds a frozen weight only if the run has changed it.
    lora.carried(model).update(name for name in stored if not tensors[name].requires_grad)
    for name in lora.exported_names(model):
        if tensors[name].is_floating_point():
            tensors[name].data = tensors[name].data.float()
    if settings.base:
        _, weights = load.read_adapter(model.get_base_model(), settings.policy, settings.model_kwargs)
        adapters.fill(model, weights, settings.policy)
    load_weights(model, stored)
    return model, readers_of(model)


def _unsharded(model: Any, settings: ModelSettings, placement: Placement) -> Any:
    """Return a sharded model's adapter on a whole starting model, on rank 0. All ranks must call this together."""
    if not load.is_name(settings.policy):
        raise UserError("A sharded adapter is merged into the files of its model. Give the policy by name or folder.")
    readers = readers_of(model)
    trained: Readers = {name: readers[name]().cpu().contiguous for name in lora.exported_names(model)}
    if placement.rank > 0:
        return None
    return _restore(settings, trained, placement.compute_dtype)[0]


def export_checkpoint(
    settings: ModelSettings,
    checkpoint: Path | None,
    output: str | os.PathLike,
    *,
    merge: bool,
    dtype: torch.dtype | str | None = None,
    weights_only: bool | None = None,
) -> str:
    """Write a checkpoint's policy, or else `model.policy`, in one plain process. Return "adapter" or "model"."""
    asked = checked_dtype(dtype)
    if merge and not (settings.adapted if checkpoint else settings.starts_from_adapter):
        raise UserError(f"--merge is for LoRA adapters, and {checkpoint or settings.policy} holds a whole model.")
    if checkpoint:
        origin = _origin_of_checkpoint(settings, reading.read_metadata(checkpoint, weights_only))
        trained = reading.read_policy(checkpoint, weights_only)
    else:
        origin = _origin_of_folder(settings)
        trained = None
    model, readers = _restore(origin.settings, trained, origin.compute_dtype)
    save(output, model, Placement(), origin, readers=readers, dtype=asked, merge=merge)
    return "adapter" if origin.settings.adapted and not merge else "model"


def carry_verdict(checkpoint: Path, folder: Path, weights_only: bool | None) -> None:
    """Give an export of the step that its run judged the summed changes, and the verdict if the files are the same."""
    report = in_bucket.report_beside(checkpoint) if checkpoint.parent.name == "checkpoints" else {}
    if "weeks" not in report or "run" not in report["settings"]:
        return
    if report["models"].get("sha256") == output_folder.weight_hashes(folder):
        add_verdict(folder, report)
    elif report["settings"]["run"]["exported_step"] == reading.read_metadata(checkpoint, weights_only)["global_step"]:
        output_folder.set_weeks(folder, report["weeks"])


def _origin_of_checkpoint(settings: ModelSettings, metadata: dict[str, Any]) -> Origin:
    ours, hparams = reading.our_part(metadata), metadata["hyper_parameters"]
    settings.commits.by_name.update(ours["commits"])
    stored = ours["export"]
    # The config and the frozen weights come from the starting model, and those of a model object cannot be compared.
    same_config = stored.get("config") == run_record.config_hash(settings)
    if hparams["policy"] and (settings.adapted or settings.has_towers or not same_config):
        reading.check_models(ours, settings, {"policy": fingerprint(settings.policy, settings.model_kwargs)})
    settings = replace(settings, processor_kwargs=hparams.get("processor_kwargs"))
    settings = run_record.as_trained(settings, hparams, stored)
    now = run_record.record(settings, stored["precision"])
    if stored.get("vocabulary") not in (None, now["vocabulary"]):
        raise UserError("The checkpoint was trained with another vocabulary. Give the original as model.tokenizer.")
    if stored["chat_template"] is None:  # an earlier release kept only the template's name
        stored = now
    return Origin(settings, hparams | ours["optimization"] | ours["extent"], stored)


def _origin_of_folder(settings: ModelSettings) -> Origin:
    """Return how `model.policy` ran when it was judged. A QLoRA adapter fits only the quantized base."""
    judged = output_folder.how_judged(ModelSource(str(settings.policy), settings.model_kwargs))
    settings = replace(settings, lora=None, quantize=settings.quantize or judged["quantize"])
    return Origin(settings, None, run_record.record(settings, judged["precision"]))


class BestStep:
    """The checkpoint of an earlier step, which is a finished run's result in place of the policy's last weights."""

    def __init__(self, checkpoint: Path, weights_only: bool | None, settings: ModelSettings, policy: nn.Module) -> None:
        self._checkpoint, self._weights_only, self._settings, self._policy = checkpoint, weights_only, settings, policy
        self._writes = _writes_to(policy)

    def stands_for(self, policy: nn.Module) -> bool:
        """Return whether the policy is still as the run left it."""
        return policy is self._policy and _writes_to(policy) == self._writes

    def export(self, folder: str | os.PathLike, dtype: torch.dtype | str | None = None, *, merge: bool = False) -> None:
        """Write the step as `export` would, from its checkpoint, so that every strategy is alike."""
        settings = self._settings
        if not load.is_name(settings.policy):  # the user's own object keeps its last weights
            settings = replace(settings, policy=copy.deepcopy(self._policy))
        export_checkpoint(settings, self._checkpoint, folder, merge=merge, dtype=dtype, weights_only=self._weights_only)


def _writes_to(policy: nn.Module) -> list[int]:
    """Return how often torch has seen each weight change."""
    return [weight._version for weight in policy.parameters()]  # noqa: SLF001
