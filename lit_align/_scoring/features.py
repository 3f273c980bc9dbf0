"""The features of a pass's images, and the positions that a model gives their tokens.

A tower is frozen, so one run for each image serves the policy, the reference and the KL pass.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._core.images import Image
from lit_align._core.ranks import to_device

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Seen(NamedTuple):
    """What a tower made of one image."""

    output: Any  # with only the fields that the language model reads
    grid: Tensor | None  # its patches in time, height and width, where positions depend on those


class Features:
    """A tower, with its results for the images of one step."""

    def __init__(self, model_with_tower: Callable[[], nn.Module], device: torch.device) -> None:
        self._find = model_with_tower
        self._device = device
        self._seen: dict[Image, Seen] = {}

    @cached_property
    def _owner(self) -> Any:
        """The innermost module that joins the tower with the language model."""
        return [module for module in self._find().modules() if hasattr(type(module), "get_image_features")][-1]

    def forget(self) -> None:
        """Let go of all features."""
        self._seen = {}

    def of(self, image: Image) -> Seen:
        """Return an image's features. The tower runs only for one that it has not just seen."""
        if image not in self._seen:
            if "mm_encoder_outputs" not in inspect.signature(self._owner.forward).parameters:
                raise UserError("Images need transformers 5.18 or later, and one of the families in docs/images.md.")
            inputs = pixel_inputs([image], self._device)
            wanted = inspect.signature(self._owner.get_image_features).parameters
            with torch.no_grad():
                output = self._owner.get_image_features(
                    **{k: v for k, v in inputs.items() if k in wanted}, return_dict=True
                )
            read = {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
            self._seen[image] = Seen(type(output)(**read), inputs.get("image_grid_thw"))
        return self._seen[image]

    def joined(self, images: Sequence[Image]) -> Any:
        """Return the features of several images, as the tower would give them together."""
        outputs = [self.of(image).output for image in images]
        fields = {"pooler_output": _chained([output.pooler_output for output in outputs])}
        if "deepstack_features" in outputs[0]:
            layers = zip(*(output.deepstack_features for output in outputs), strict=True)
            fields["deepstack_features"] = [_chained(layer) for layer in layers]
        return type(outputs[0])(**fields)

    @property
    def has_spatial_positions(self) -> bool:
        return hasattr(self._owner, "get_rope_index")

    def positions(self, prompt: Prompt, start: int, count: int) -> np.ndarray:
        """Return the positions in time, height and width of some tokens of a prompt, or of a reply behind it."""
        places = np.arange(start, start + count)
        if not prompt.images:
            return np.tile(places, (3, 1))
        kinds = torch.from_numpy(prompt.ids < 0).int()[None]
        grids = torch.cat([self.of(image).grid for image in prompt.images]).cpu()  # type: ignore[misc]
        table = self._owner.get_rope_index(torch.from_numpy(prompt.tokens)[None], kinds, image_grid_thw=grids)[0][:, 0]
        inside = np.minimum(places, len(prompt) - 1)
        return table.numpy()[:, inside] + (places - inside)


def _chained(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [each for part in parts for each in part]


def pixel_inputs(images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
    """Return what a model's `forward` takes for these images, beside the text."""
    inputs = images[0].vision.inputs([image.key for image in images])
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and name not in _TEXT_INPUTS}
    return {name: to_device(value, device, value.dtype) for name, value in tensors.items()}
