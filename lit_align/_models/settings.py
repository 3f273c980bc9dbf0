"""The settings that say which models to load, and how."""

import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from torch import nn

from lit_align._core.errors import UserError
from lit_align._core.plain_values import name_of, plain_value
from lit_align._models import checkpointing, load, lora, precision, quantized, towers
from lit_align._models.placement import Placement
from lit_align._models.tokenizer import load_tokenizer


class Commits:
    """The commit that each Hub model had when a run first looked, since its `main` may move. Checkpoints hold them."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}  # by "name@revision", as the user gave those
        self._folders: set[Any] = set()  # these have no commit. One in a bucket is downloaded once

    def pinned(self, source: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `model_kwargs` with the commit as their revision, if `source` is on the Hub."""
        if not load.is_name(source) or source in self._folders:
            return model_kwargs
        if load.is_own(source):
            load.refresh(source)
            self._folders.add(source)
            return model_kwargs
        name = f"{source}@{model_kwargs.get('revision') or 'main'}"
        if name not in self.by_name:
            config = load.find_file(source, "config.json", model_kwargs)
            config = config or load.find_file(source, "adapter_config.json", model_kwargs)
            found = config and re.search(r"/snapshots/([0-9a-f]{40})/", config.as_posix())
            if not found:
                return model_kwargs
            self.by_name[name] = found[1]
        return model_kwargs | {"revision": self.by_name[name]}


@dataclass(frozen=True)
class ModelSettings:
    """What the user decides about the models."""

    policy: Any
    reference: Any = None
    lora: dict[str, Any] | None = None
    quantize: str | None = None
    gradient_checkpointing: checkpointing.Checkpointing = False
    given_kwargs: dict[str, Any] = field(default_factory=dict)  # `model.model_kwargs`
    cache_reference: bool = False
    tokenizer: Any = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    compile: bool = False
    processor_kwargs: dict[str, Any] | None = None
    commits: Commits = field(default_factory=Commits)

    def plain(self) -> dict[str, Any]:
        """As a checkpoint recalls them."""
        sources = {name: name_of(getattr(self, name)) for name in ("policy", "reference", "tokenizer")}
        others = [setting.name for setting in fields(self) if setting.name not in (*sources, "commits")]
        return sources | {name.replace("given_", "model_"): plain_value(getattr(self, name)) for name in others}

    def check(self, placement: Placement) -> None:
        """Refuse what cannot work, before any weights load."""
        if not (load.is_name(self.policy) or isinstance(self.policy, nn.Module)):
            raise UserError("Give `policy`: a name, folder or model. A checkpoint cannot recall a model object.")
        checkpointing.check(self.gradient_checkpointing)
        if self.lora is not None:
            lora.lora_config(self.lora)
        precision.check_trainable(placement)
        if self.quantize is None:
            return
        if self.quantize not in ("4bit", "8bit"):
            raise UserError(f"model.quantize must be 4bit or 8bit, not {self.quantize!r}.")
        if not load.is_name(self.policy):
            raise UserError("model.quantize applies while loading, so give the policy as a name or folder.")
        quantized.require_bitsandbytes()
        if not self.adapted:
            raise UserError("Quantized weights cannot be trained. Add model.lora, or drop model.quantize.")
        if placement.sharded:
            raise UserError(quantized.NOT_SHARDED)
        if placement.precision in ("bf16-true", "16-true", "64-true"):
            raise UserError(f"model.quantize needs a mixed precision or 32-true, not {placement.precision}.")

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """The options with which the policy is loaded. They pin a Hub model to one commit."""
        return self.commits.pinned(self.policy, self.given_kwargs)

    @cached_property
    def loaded_tokenizer(self) -> Any:
        return self.tokenizer_with(self.chat_template)

    def tokenizer_with(self, chat_template: str | None) -> Any:
        if self.tokenizer is None:
            return load_tokenizer(self.policy, chat_template, **self.model_kwargs)
        return load_tokenizer(self.tokenizer, chat_template, **load.for_base(self.model_kwargs))

    @cached_property
    def base(self) -> tuple[str, dict[str, Any]] | None:
        """The model under the policy and how to load it, if the policy names an adapter."""
        return load.adapter_base(self.policy, self.model_kwargs) if load.is_name(self.policy) else None

    @property
    def starts_from_adapter(self) -> bool:
        return self.base is not None if load.is_name(self.policy) else lora.has_adapter(self.policy)

    @property
    def has_towers(self) -> bool:
        return towers.in_config(load.load_config(self.policy, **self.model_kwargs))

    @property
    def adapted(self) -> bool:
        return self.lora is not None or self.starts_from_adapter

    @property
    def reference_source(self) -> Any:
        return self.policy if self.reference is None else self.reference

    @property
    def reference_kwargs(self) -> dict[str, Any]:
        """A revision or subfolder locates the policy alone."""
        if self.reference_source == self.policy:
            return self.model_kwargs
        return self.commits.pinned(self.reference, load.for_base(self.given_kwargs))
