"""The only code that knows what earlier releases stored. Every other reader sees today's format."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import yaml

from lit_align._checkpoint.format import FORMAT_VERSION, KEY, NO_HOLD_OUT, DataOrigin, HoldOutRecord, ModuleState
from lit_align._core.batch import Request, Rows, Side
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of

_HEADER = "# lit_align format: "
CONFIG_HEADER = f"{_HEADER}{FORMAT_VERSION}\n"

# An export of format 1 has no manifest, and is known by its card.
_FORMAT_1_MARK = "made with lit_align and these settings:"
_FORMAT_1_CARD = re.compile(
    rf"---\n(library_name: \w+\n|base_model: .*\n|tags:\n|- .*\n)+---\n\n# Aligned with \w+\n\n.*{_FORMAT_1_MARK}\n\n"
    r"```yaml\n((?!```).*\n)*```\n"
)
_FORMAT_1_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

# Without hashes, the inputs must at least have the same names.
_NAMES = ["data.train", "data.transform", "model.tokenizer", "model.chat_template", "model.chat_template_kwargs"]
_COPYING = 1.0  # seconds, by which the dates of files that were copied together may differ


class ChangedDefault(NamedTuple):
    """A setting whose default changed. For a new setting, `before` is the value that gives the old behaviour."""

    last_format: int  # that had the old default
    before: Any
    now: Any


CHANGED_DEFAULTS = {
    "data.max_length": ChangedDefault(1, before=1024, now=None),
    "data.val_fraction": ChangedDefault(1, before=0.1, now=None),
    "data.balance": ChangedDefault(1, before="oversample", now="auto"),
    "data.group_by_prompt": ChangedDefault(1, before=False, now=None),
    "model.anchor": ChangedDefault(2, before=0.0, now=None),
}


def upgrade(checkpoint: dict[str, Any], path: Path | None = None, *, from_gpu: bool = False) -> None:
    """Bring a Lightning checkpoint to today's format, in place.

    Args:
        checkpoint: It must hold an AlignmentModule's state.
        path: Where it lies. The run's config.yaml supplies what format 1 left out.
        from_gpu: Whether its tensors were saved from a GPU.
    """
    if KEY not in checkpoint:
        raise UserError("This checkpoint was not written by lit_align.")
    if checkpoint[KEY]["format_version"] == FORMAT_VERSION:
        return
    hparams = checkpoint.get("hyper_parameters", {})
    version = checkpoint[KEY]["format_version"]
    checkpoint[KEY] = upgrade_module_state(checkpoint[KEY], hparams)
    hparams["anchor"] = 0.0
    if version > 1:
        return
    config_file = config_beside(path) if path else None
    config = read_config(config_file) if config_file else {}
    checkpoint[KEY]["export"]["precision"] = _precision_of_format_1(checkpoint, config, from_gpu=from_gpu)
    _reset_unused_schedule_settings(hparams, checkpoint[KEY]["optimization"].get("lr_scheduler"))

    data_settings = checkpoint.get("datamodule_hyper_parameters") or config.get("data")
    dated = config_file or path  # a run writes its config.yaml at its first batch
    for state in checkpoint.values():
        if isinstance(state, dict) and {"fingerprint", "window"} <= state.keys():  # under the DataModule's class name
            state |= upgrade_data_state(state, checkpoint["global_step"])
            if data_settings and dated:
                state["origin"]["settings"] = dotted(data=data_settings, model=hparams)
                state["origin"]["read_at"] = dated.stat().st_mtime


def upgrade_module_state(state: dict[str, Any], hparams: dict[str, Any]) -> ModuleState:
    """Return a module's state in today's format. A module that a host holds has no `hparams`."""
    _refuse_newer(state["format_version"], "checkpoint")
    if state["format_version"] == FORMAT_VERSION:
        return cast(ModuleState, state)
    if state["format_version"] == 2:
        return cast(ModuleState, state | {"format_version": FORMAT_VERSION, "anchor": 0.0})
    # Two releases wrote format 1. The first of them stored none of the keys that have a fallback here.
    return ModuleState(
        format_version=FORMAT_VERSION,
        fingerprints=state["fingerprints"],
        model=state["model"],
        model_kwargs=dict(hparams.get("model_kwargs") or {}) if hparams else None,
        commits={},
        extent={},
        validation={},
        reference_name=state["reference_name"],
        reference_changed=False,
        layout=state["layout"],
        towers_frozen=state.get("towers_frozen", False),
        optimization=state["optimization"] and {"warmup": 10, "lr_floor": 0.0} | state["optimization"],
        rates=state.get("rates", [state["learning_rate"]]),
        loss=state.get("loss") or hparams["loss"]["class_path"],
        anchor=0.0,
        baseline={"totals": state["baseline"], "kl_watch": state.get("kl_watch", {})},
        scores=state["scores"],
        export={"precision": "32-true", "chat_template": None, "template_is_file": False},
    )


def scores_in_table(
    scores: Mapping[str, Any], reference: list[Any], split: Rows, sides: Sequence[Side]
) -> Iterator[tuple[Request, float]]:
    """Yield the reference's scores that an earlier release kept for a split, in a table of its rows and sides.

    `reference` is all that decides a score, with the model's fingerprint first.
    """
    stored = scores.get(hash_of([reference[0], split.fingerprint, len(sides), *reference[1:]]))
    if stored is None:
        return
    known = stored["cells"] if "cells" in stored else stored["known"][:, None].expand(stored["table"].shape)
    for (index, side), value in zip(known.nonzero().tolist(), stored["table"][known].tolist(), strict=True):
        row = split[index]
        yield (row.prompt, row.side(sides[side])), value


def upgrade_data_state(state: dict[str, Any], step: int = 0) -> dict[str, Any]:
    """Return the DataModule's state in today's format."""
    unknown = DataOrigin(reader=0, settings={}, inputs=None, read_at=None)
    loop = {"epoch": 0, "batches": 0, "accumulation": 1, "due": "nothing", "validated_at": step - 1, "metrics": {}}
    state = {"group_by_conversation": False, "mix": None, "day": None, "loop": loop, "origin": unknown} | state
    return {"hold_out_rule": "copies" if state["origin"]["reader"] else "conversations"} | state


def held_out_share(origin: DataOrigin) -> float | None:
    """Return the `data.val_fraction` of a checkpoint's run. Format 1 did not always store its default."""
    return origin["settings"].get("data.val_fraction", 0.1 if origin["reader"] == 0 else None)


def dotted(**sections: Any) -> dict[str, Any]:
    """Return the settings of several sections under their dotted names, such as `data.train`."""
    return {f"{section}.{name}": value for section, settings in sections.items() for name, value in settings.items()}


def config_beside(checkpoint: Path) -> Path | None:
    """Return the config.yaml of the run whose folder holds this checkpoint."""
    config = checkpoint.parent.parent / "config.yaml"
    return config if config.is_file() else None


def read_config(file: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml, as they were written."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}  # the parser names the fault, if a command needs this file
    return config if isinstance(config, dict) else {}


def upgrade_config(file: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml, with the defaults of its day for those that it lacks."""
    version = 1
    for line in file.read_text(encoding="utf-8", errors="replace").splitlines():
        if line.startswith(_HEADER) and line.removeprefix(_HEADER).isdecimal():
            version = int(line.removeprefix(_HEADER))
    _refuse_newer(version, "run's config.yaml")
    config = read_config(file)
    for name, default in CHANGED_DEFAULTS.items():
        section, _, setting = name.partition(".")
        if version <= default.last_format and isinstance(config.get(section), dict):
            config[section].setdefault(setting, default.before)
    if version == 1 and isinstance(config.get("model"), dict):
        _reset_unused_schedule_settings(config["model"], config["model"].get("lr_scheduler"))
    if version <= 2 and isinstance(config.get("model"), dict) and not _has_deepspeed_config(config):
        config["model"]["lr_scheduler"] = config["model"].get("lr_scheduler") or "constant_with_warmup"
    if version == 2 and config.get("data", {}).get("balance") == "auto" and _weighs_labels_alike(config):
        config["data"]["balance"] = "oversample"
    return config


def _weighs_labels_alike(config: dict[str, Any]) -> bool:
    """Return whether a run's loss had equal class weights. Format 2's `auto` then always oversampled."""
    arguments = (config["model"].get("loss") or {}).get("init_args", {})
    return arguments.get("desirable_weight") == arguments.get("undesirable_weight")


def _has_deepspeed_config(config: dict[str, Any]) -> bool:
    """Return whether a run gave DeepSpeed a config of its own, which may hold the schedule."""
    strategy = (config.get("trainer") or {}).get("strategy")
    return isinstance(strategy, dict) and bool(strategy.get("init_args", {}).get("config"))


def _refuse_newer(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"The {what} has format {version}, and this lit_align reads up to {FORMAT_VERSION}. Upgrade.")


def _reset_unused_schedule_settings(model: dict[str, Any], schedule: Any) -> None:
    """Reset a warm-up or a floor that the schedule never read. Format 1 allowed those, and today they are refused."""
    if "warmup" in model and schedule not in (None, "constant_with_warmup", "linear", "cosine"):
        model["warmup"] = 10
    if "lr_floor" in model and schedule not in ("linear", "cosine"):
        model["lr_floor"] = 0.0


def _precision_of_format_1(checkpoint: dict[str, Any], config: dict[str, Any], *, from_gpu: bool) -> str:
    """Return the Trainer's precision, which format 1 did not store."""
    weights = checkpoint.get("module") or checkpoint.get("state_dict") or {}  # DeepSpeed's, or any other's
    dtypes = {weight.dtype for weight in weights.values() if isinstance(weight, torch.Tensor)}
    if torch.float32 not in dtypes and torch.bfloat16 in dtypes:
        return "bf16-true"
    if torch.float32 not in dtypes and torch.float16 in dtypes:
        return "16-true"
    trainer = config.get("trainer")
    if not trainer:
        return "32-true"
    if precision := trainer.get("precision"):
        short_names = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
        return short_names.get(str(precision), str(precision))
    # The command line chose. FSDP2 keeps its tensors in other files, so only its accelerator tells.
    fsdp_on_gpu = not weights and trainer.get("accelerator") != "cpu"
    return "bf16-mixed" if from_gpu or fsdp_on_gpu else "32-true"


def files_by_card(card: str, model_files: set[str]) -> set[str]:
    """Return the files that belong to an export with no manifest. A card that someone has edited is theirs."""
    if _FORMAT_1_MARK not in card:
        return set()
    files = {*model_files, *_FORMAT_1_FILES}
    if _FORMAT_1_CARD.fullmatch(card):
        files.add("README.md")
    return files


def quantize_in_card(card: str) -> str | None:
    """Return the `model.quantize` that an adapter trained with."""
    found = re.search(r"^quantize: (4bit|8bit)$", card.partition(_FORMAT_1_MARK)[2], re.MULTILINE)
    return found[1] if found else None


def hold_out_beside(export: Path) -> HoldOutRecord:
    """Return the record that an earlier release's export lacks, from the config and the report in its run's folder."""
    config_file, report_file = (export.resolve().parent / name for name in ("config.yaml", "report.json"))
    if export.name != "model" or not (config_file.is_file() and report_file.is_file()):
        return NO_HOLD_OUT
    data, report = upgrade_config(config_file).get("data", {}), json.loads(report_file.read_bytes())
    settings = {name: data.get(name) for name in ("val_fraction", "hold_out_by", "hold_out_latest", "max_length")}
    return HoldOutRecord(
        settings=settings | {"hold_out_rule": "copies" if "hold_out_by" in data else "conversations"},
        paired="desirable" not in report["data"]["train"],
        supervised=report.get("supervised", False),
        prompts={name: split["prompts"] for name, split in report["data"].items() if name != "test"},
        digest=None,
    )


def users_change(saved: DataOrigin, now: DataOrigin, files: Sequence[str], settings: Mapping[str, Any]) -> str | None:
    """Return why rows that differ from a checkpoint's count as the user's change, or None if they are a correction.

    `files` hold today's rows. `settings` are the DataModule's and the module's, by dotted name.
    """
    for name in now["settings"]:
        if name != "data.val" and (problem := _changed_setting(name, saved, now, settings)):
            return problem
    if bool(saved["settings"].get("data.val")) != now["settings"]["data.val"]:
        return "data.val was added or removed, which changes the rows that are held out"
    if saved["inputs"] is None:
        return _change_without_hashes(saved, now, [Path(file) for file in files], settings)
    if saved["inputs"] != now["inputs"] or saved["reader"] == now["reader"]:
        return "its rows, transform, tokenizer or chat template differ, or the loss takes another kind of row"
    return None


def _changed_setting(name: str, saved: DataOrigin, now: DataOrigin, settings: Mapping[str, Any]) -> str | None:
    if name not in saved["settings"] or name not in settings:
        return None
    before, after = saved["settings"][name], settings[name]
    default = CHANGED_DEFAULTS.get(name)
    is_new_default = default and saved["reader"] != now["reader"] and (before, after) == (default.before, default.now)
    is_spelled_out = (name, before, after) == ("data.balance", "auto", "oversample")  # by the upgrade of its config
    if before == after or is_new_default or is_spelled_out:
        return None
    return f"{name} was {before}, and is now {after}"


def _change_without_hashes(
    saved: DataOrigin, now: DataOrigin, files: list[Path], settings: Mapping[str, Any]
) -> str | None:
    """Judge by names and dates, which is all that format 1 allows."""
    if saved["read_at"] is None or not all(file.is_file() for file in files):
        return "its rows differ, and an earlier release's checkpoint can vouch only for local files"
    for name in _NAMES:
        if problem := _changed_setting(name, saved, now, settings):
            return problem
    loss_before, loss = saved["settings"].get("model.loss", {}), settings.get("model.loss", {})
    if loss_before.get("class_path") != loss.get("class_path"):
        return "its rows differ, and so does the loss"
    for file in [*files, *_tokenizer_files(settings)]:
        if file.stat().st_mtime > saved["read_at"] + _COPYING:
            return (
                f"{visible(str(file))} was written after the run had read it. If it was only copied, give it back its "
                "date, with `cp -p` or `touch -d`"
            )
    return None


def _tokenizer_files(settings: Mapping[str, Any]) -> list[Path]:
    """Return the local files that hold the tokenizer and the chat template."""
    folder = Path(settings.get("model.tokenizer") or settings.get("model.policy") or "")
    files = [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]
    template = settings.get("model.chat_template") or ""
    if "{" not in template and Path(template).is_file():
        files.append(Path(template))
    return files
