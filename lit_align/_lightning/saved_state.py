"""What a checkpoint says about a module, and whether a run may continue from it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from lit_align._checkpoint import reading as saved
from lit_align._checkpoint.format import FORMAT_VERSION, NO_HOLD_OUT, ModuleState
from lit_align._checkpoint.trust import without_trust
from lit_align._checkpoint.upgrade import dotted, upgrade_module_state
from lit_align._core.batch import PreparedData
from lit_align._core.errors import UserError
from lit_align._core.plain_values import name_of, plain_value
from lit_align._core.secrets import without_secrets
from lit_align._export.run_record import record
from lit_align._lightning.models import Models
from lit_align._lightning.optimizer import Optimization
from lit_align._models import frozen
from lit_align._models.load import HUB_KEYS, load_config, reading_options, uncompiled
from lit_align._models.settings import ModelSettings
from lit_align._objective.anchor import default_weight
from lit_align._objective.objective import Objective
from lit_align.losses import Loss
from lit_align.losses._description import describe_loss

_HOW_IT_TRAINED = ("loss", "learning_rate", "optimizer", "lr_scheduler", "warmup", "weight_decay", "lr_floor", "anchor")
# These `model_kwargs` say where the files are, how to compute, or what the loss adds. The model stays the same.
_SAME_MODEL = [
    *HUB_KEYS,
    "force_download",
    "trust_remote_code",
    "use_safetensors",
    "weights_only",
    "attn_implementation",
    "experts_implementation",
    "use_kernels",
    "use_cache",
    "dtype",
    "torch_dtype",
    "device_map",
    "max_memory",
    "low_cpu_mem_usage",
    "offload_folder",
    "output_router_logits",
    "router_aux_loss_coef",
]


class SavedState:
    """Collects the state of a module's parts for a checkpoint, and hands it back to them."""

    def __init__(self, models: Models, objective: Objective, optimization: Optimization, anchor: float | None) -> None:
        self._given_anchor = anchor
        self._loaded_anchor: float | None = None
        self._models, self._objective, self._optimization = models, objective, optimization
        self.loaded: ModuleState | None = None  # our part of the last checkpoint that was loaded
        self._trained_with: dict[str, Any] = {}  # and its settings
        self._extent: dict[str, Any] = {}  # the steps and rows behind today's weights
        self._prefix = ""  # of the load under way, which torch does not tell the last hook

    def settings(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that made today's weights: a checkpoint's, until a step is taken with the module's."""
        earlier = {} if self._objective.trained else self._trained_with
        return without_trust({**hparams, **earlier})

    def anchor(self, loss: Loss) -> float:
        """Return the anchor's weight: the user's, or else that of the checkpoint's run, or else the default."""
        if not loss.needs_reference:
            return 0.0
        known = self._loaded_anchor if self._given_anchor is None else self._given_anchor
        return default_weight(loss) if known is None else known

    def for_export(self) -> dict[str, Any]:
        """Return the precision and the chat template that made today's weights."""
        if self.loaded and not self._objective.trained:
            return self.loaded["export"]
        return record(self._models.settings, self._models.placement.precision) | {"config": self._models.config_hash}

    def for_card(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """Return all that a model card says of the run."""
        optimized_with = self._optimization.description or (self.loaded["optimization"] if self.loaded else {})
        return self.settings(hparams) | optimized_with | self._extent

    def note_extent(self, steps: int, data: PreparedData | None) -> None:
        """Note how long the run has trained, on how many rows, and what it held out."""
        rows = {name: len(split) for name, split in data.splits.items()} if data else {}
        self._extent = {"steps": steps, "rows": rows, "hold_out": data.hold_out if data else None}

    @property
    def hold_out(self) -> Mapping[str, Any] | None:
        """What the run behind today's weights held out. None before any run."""
        return (self._extent.get("hold_out") or NO_HOLD_OUT) if self._extent else None

    def hook_into(self, module: nn.Module) -> None:
        """Keep out of the module's state what is loaded from its source again: the reference, and an unchanged base.

        With hooks, this also holds inside a host module, and loading stays strict about what trains.
        """
        module.register_state_dict_post_hook(partial(self._drop_restorable))  # torch sets an attribute on this hook
        module.register_load_state_dict_post_hook(self._forgive_restorable)

    def _drop_restorable(self, module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
        restorable: set[str] = set()
        if module.policy is not None:
            policy = uncompiled(module.policy)
            restorable = _in_policy(frozen.recorded(policy) - frozen.changed(policy))
        for key in [key for key in state if _is_among(key, prefix, restorable)]:
            if not (self._models.reference.changed and key.startswith(f"{prefix}reference.")):
                del state[key]

    def note_load(self, keys: Iterable[str], prefix: str) -> None:
        """Note that weights with these keys are being loaded into the module."""
        self._prefix = prefix
        self._models.note_loaded_weights()
        self._objective.evaluations.forget()
        if any(key.startswith(f"{prefix}reference.") for key in keys):
            self._models.reference.note_own_weights()

    def _forgive_restorable(self, module: Any, keys: Any) -> None:
        optional = _in_policy(frozen.recorded(uncompiled(module.policy)))
        # Earlier releases left out every weight that was frozen.
        weights = module.named_parameters(remove_duplicate=False)
        optional |= {_plain(name) for name, weight in weights if not weight.requires_grad}
        keys.missing_keys[:] = [key for key in keys.missing_keys if not _is_among(key, self._prefix, optional)]

    def state_dict(self, loss: Loss, learning_rate: float, step: int) -> ModuleState:
        settings = self._models.settings
        return ModuleState(
            format_version=FORMAT_VERSION,
            fingerprints=self._models.fingerprints,
            model={"lora": plain_value(settings.lora), "quantize": settings.quantize},
            model_kwargs=_changing_the_model(settings.model_kwargs),
            commits=dict(settings.commits.by_name),
            validation=self._objective.evaluations.latest,
            reference_name=without_secrets(name_of(settings.reference_source) or name_of(settings.policy)),
            reference_changed=self._models.reference.changed,
            layout=self._layout(),
            towers_frozen=True,
            optimization=self._optimization.description,
            rates=self._optimization.rates or [learning_rate],
            loss=describe_loss(loss)["class_path"],
            anchor=self.anchor(loss),
            baseline=self._objective.baseline.state_dict(loss, step),
            scores=self._models.reference.state_dict(),
            export=self.for_export(),
            extent=self._extent,
        )

    def load_state_dict(self, stored: Mapping[str, Any], loss: Loss, hparams: Mapping[str, Any]) -> None:
        """Give each part its state. `hparams` are the checkpoint's, where it has any."""
        state = upgrade_module_state(dict(stored), dict(hparams))
        saved.check_models(state, self._models.settings, self._models.fingerprints)
        self._models.note_loaded_weights()
        self._models.reference.load_state_dict(state["scores"])
        same_loss = state["loss"] == describe_loss(loss)["class_path"]  # one loss's baseline means nothing to another
        self._objective.load_state_dict(state["baseline"] if same_loss else None)
        self._loaded_anchor = state["anchor"] if same_loss else None
        self._trained_with = {name: hparams[name] for name in _HOW_IT_TRAINED if name in hparams}
        self._extent = state["extent"]
        self.loaded = state

    def check_before_loading(self, state: ModuleState, path: Any, *, fitting: bool) -> None:
        saved.check_models(state, self._models.settings, self._models.fingerprints)
        if state["reference_changed"]:  # FSDP2 reads only the weights that the module's own state has
            self._models.reference.note_own_weights()
        if fitting:
            _check_model_kwargs(state, self._models.settings)
            _check_layout(state, self._layout(), path)

    def _layout(self) -> dict[str, Any]:
        return {"kind": self._models.placement.kind, "world_size": self._models.placement.world_size}


def _changing_the_model(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those `model_kwargs` that decide what the model computes, as plain values. Dropout is always off."""
    public = without_secrets(plain_value(model_kwargs))
    return {name: value for name, value in public.items() if name not in _SAME_MODEL and "dropout" not in name}


def _check_model_kwargs(state: ModuleState, settings: ModelSettings) -> None:
    """Refuse `model_kwargs` that make another model than the checkpoint's. One left out has its config's value."""
    if state["model_kwargs"] is None:
        return
    before, now = _changing_the_model(state["model_kwargs"]), _changing_the_model(settings.model_kwargs)
    if before == now:
        return
    config = load_config(settings.policy, **reading_options(settings.model_kwargs))
    own = {name: plain_value(getattr(config, name, None)) for name in [*before, *now]}
    saved.check_same(dotted(model_kwargs=own | before), dotted(model_kwargs=own | now))


def _check_layout(state: ModuleState, after: dict[str, Any], path: Any) -> None:
    """Optimizer state is stored as its strategy holds it, and ZeRO's in one piece per device."""
    before = state["layout"]
    if before["kind"] != after["kind"]:
        problem = f"was saved under {before['kind']}, and this run uses {after['kind']}. Resume with that strategy"
    elif before["kind"].startswith("ZeRO") and before["world_size"] != after["world_size"]:
        problem = (
            f"holds {before['kind']} state for {before['world_size']} devices, and this run has {after['world_size']}. "
            f"Resume with --trainer.devices {before['world_size']} (over all nodes)"
        )
    else:
        return
    raise UserError(
        f"The checkpoint {problem}. Or continue from its weights, with a fresh optimizer:\n"
        f"  lit-align export --ckpt_path {path} --output exported\n"
        f"then repeat this command without --ckpt_path, adding:\n"
        f"  --model.policy exported --model.reference {state['reference_name'] or 'THE_STARTING_MODEL'}"
    )


def _in_policy(names: set[str]) -> set[str]:
    return {f"policy.{_plain(name)}" for name in names}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which `torch.compile` adds


def _is_among(key: str, prefix: str, names: set[str]) -> bool:
    """Return whether a key of the state is one of the module's `names`, or belongs to its reference."""
    name = key.removeprefix(prefix)
    return key.startswith(prefix) and (name.startswith("reference.") or _plain(name) in names)
