"""Run a transformers model on a packed stream, and leave it as it was.

The whole model is called, with our functions standing in for those that mix tokens, and for the head: ZeRO-3 and FSDP2
gather weights in module hooks, which calling its parts would skip.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._core.errors import UserError
from lit_align._core.patching import patched
from lit_align._core.ranks import to_device
from lit_align._scoring import experts, gated, layers, longrope, norms, recurrent
from lit_align._scoring.attention import by_segment
from lit_align._scoring.features import Features
from lit_align._scoring.logits import Logits, pick
from lit_align._scoring.plan import PassResult, Stream
from lit_align._scoring.stand_ins import playing, replaced, stand_in

_NAME = "lit_align_packed"
# What models hand to their attention that does not change its result. Dropout is off in every model that we score.
_HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict"}
_HARMLESS |= {"output_attentions", "output_hidden_states", "output_router_logits"}


class Parts:
    """The parts of a model that a pass patches. It keeps none of them alive."""

    def __init__(self, model: nn.Module, *, fused_norms: bool) -> None:
        modules = list(model.modules())
        self.tempered = WeakSet(module for module in modules if layers.is_tempered(module))
        self.checkpointable = WeakSet(module for module in modules if hasattr(module, "gradient_checkpointing"))
        self.gated = WeakSet(filter(gated.suits, modules))
        self.recurrent = recurrent.sources(model)
        self.spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        self.norms = norms.kinds(modules) if fused_norms else set()


class Pass:
    """One forward pass over a stream."""

    def __init__(
        self, model: Any, parts: Parts, stream: Stream, attend: Callable[..., Tensor], features: Features | None = None
    ) -> None:
        self.features = features  # if any of the stream's prompts has an image
        self.model, self.stream, self.attend = model, stream, attend
        self.config = model.config.get_text_config()
        # Some releases of transformers drop the soft cap under SDPA. Score the model as it runs for its user.
        self.capped = self.config._attn_implementation != "sdpa"  # noqa: SLF001  transformers has no public name for it
        self.parts = parts
        self.recurrent = {file: recurrent.replacements(file, stream) for file in parts.recurrent}
        self.windows: list[int | None] = []  # what each attention call was told
        self.unknown: set[str] = set()  # arguments of attention that we cannot honour

    def run(self, head: Logits | None, **options: Any) -> PassResult:
        """With `head`, the log-probs come from the chunked head."""
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, stand_in("attention"))
        model, stream = self.model, self.stream
        with ExitStack() as stack:
            stack.enter_context(self._layers())
            stack.enter_context(longrope.by_row(model, stream.long_tokens))
            if head:
                stack.enter_context(head.as_logps(model, lambda hidden: hidden[0], stream.targets))
            checkpointed = any(module.gradient_checkpointing for module in self.parts.checkpointable)
            for block in self.parts.gated if torch.is_grad_enabled() and not checkpointed else ():
                stack.enter_context(patched(block, "forward", partial(gated.forward, block)))
            for module in self.parts.checkpointable:
                if checkpoint := vars(module).get("_gradient_checkpointing_func"):
                    stack.enter_context(patched(module, "_gradient_checkpointing_func", self._replayed(checkpoint)))
            output = model(
                input_ids=stream.ids,
                **self._positions_and_images(),
                # Of a model that is spread over devices, accelerate would move a tensor to the first.
                logits_to_keep=stream.keep.cpu().numpy() if self.parts.spread else stream.keep,
                use_cache=False,
                **options,
            )
        stream.stop_remembering()
        # Only now: a sharded model does not survive an error in the middle of its forward pass.
        if self.unknown:
            raise UserError(f"Packing cannot honour what this model's attention is given: {sorted(self.unknown)}.")
        if self.windows != layers.windows(self.config):
            raise UserError("This model's layers do not all hand their attention and window to us.")
        logits = output.logits[0]
        logps = logits[:, 0] if head else pick(logits, stream.targets)
        states = {at: output.hidden_states[at][0, stream.keep] for at in options.get("output_hidden_states", ())}
        return PassResult(logits, getattr(output, "aux_loss", None), stream.by_request(logps), states)

    def _positions_and_images(self) -> dict[str, Any]:
        stream, features = self.stream, self.features
        inputs: dict[str, Any] = {"position_ids": stream.positions}
        if features and features.has_spatial_positions:
            fed = [features.positions(s.prompt, s.position, len(s.ids)) for s in stream.segments[stream.first :]]
            inputs["position_ids"] = to_device(np.concatenate(fed, 1), stream.ids.device)[:, None]
        if features and (images := stream.images()):
            inputs["mm_encoder_outputs"] = {"image": features.joined(images)}
        return inputs

    @contextmanager
    def _layers(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(playing("attention", self._attention))
            stack.enter_context(patched(self.config, "_attn_implementation_internal", _NAME))
            stack.enter_context(experts.under_autocast())
            stack.enter_context(norms.fused(self.parts.norms))
            for module in self.parts.tempered:
                stack.enter_context(patched(module, "attn_temperature_tuning", False))
            for file, functions in self.recurrent.items():
                for name, function in functions.items():
                    stack.enter_context(replaced(file, name, function, role=f"{file.__name__}.{name}"))
            yield

    def _replayed(self, checkpoint: Callable) -> Callable:
        """Gradient checkpointing runs a layer again in backward, when the model has its own functions back."""

        def wrapper(layer: Callable, *args: Any, **kwargs: Any) -> Any:
            return checkpoint(self._layers()(layer), *args, **kwargs)

        return wrapper

    def _attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        stream = self.stream
        others |= {"attention_mask": attention_mask, "is_causal=False": True if is_causal is False else None}
        self.unknown |= {name for name, given in others.items() if given is not None} - _HARMLESS
        self.windows.append(sliding_window)
        if stream.remembering:
            count = sum(stream.lengths[: stream.trunks])
            stream.memories.append([x[:, :, :count].detach().clone() for x in (key, value)])
        elif stream.first:
            key, value = (torch.cat(pair, 2) for pair in zip(stream.memories.pop(0), (key, value), strict=True))
        if module in self.parts.tempered:
            query = layers.tempered(module, query, stream.positions)
        scale = query.size(-1) ** -0.5 if scaling is None else scaling
        softcap = softcap if self.capped else None
        chunk = layers.chunk(self.config, module)
        attend = self.attend
        if self.features and not stream.first and layers.sees_whole_images(self.config, sliding_window):
            attend = partial(by_segment, whole_images=True)
        return attend(stream, query, key, value, scale, sliding_window, softcap, sinks=s_aux, chunk=chunk), None
