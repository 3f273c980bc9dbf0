"""Images: each is stored once under the hash of its bytes, and a text names it by a mark that holds that hash."""

import base64
import io
import json
import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lit_align._core import disk
from lit_align._core.errors import UserError

MARK = re.compile("\ufdd4([0-9a-f]{32})\ufdd5")  # Unicode reserves these characters for a program's own use
INSTALL = "Run: pip install 'lit-align[images]'"
_THUMBNAIL = (192, 192)


def mark_of(key: str) -> str:
    """Return the text that stands for an image."""
    return f"\ufdd4{key}\ufdd5"


def key_of(content: bytes) -> str:
    """Return the name of an image file's content."""
    return xxhash.xxh3_128_hexdigest(content)


def path_of(key: str) -> Path:
    """Return where an image is stored."""
    return disk.cache_folder("images") / f"v1-{key}.image"


def store(content: bytes) -> str:
    """Store an image file's content, and return its key."""
    key = key_of(content)
    if not path_of(key).is_file():
        disk.prepare_to_write("images")
        with disk.lock(disk.cache_folder("images").with_suffix(".lock")), disk.replacing(path_of(key)) as staged:
            staged.write_bytes(content)
    return key


def opened(key: str) -> Any:
    """Return an image upright and in RGB, as transformers loads one for a chat."""
    from transformers.image_utils import load_image

    if not path_of(key).is_file():
        raise UserError("An image is gone from the cache, which was pruned while this job ran. Start it again.")
    return load_image(str(path_of(key)))


def data_url(key: str, *, thumbnail: bool = False) -> str:
    """Return an image's own file, or a small JPEG of it, as a data URL."""
    from PIL import Image

    content = path_of(key).read_bytes()
    if thumbnail:
        image, buffer = opened(key), io.BytesIO()
        image.thumbnail(_THUMBNAIL)
        image.save(buffer, "JPEG")
        content = buffer.getvalue()
    return f"data:{Image.open(io.BytesIO(content)).get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


def as_parts(text: str, part_of: Any) -> list[dict[str, Any]]:
    """Return a text as a list of content parts. `part_of` makes an image's part from its key."""
    pieces = enumerate(MARK.split(text))
    return [part_of(piece) if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]


def with_parts(prompt: Any, *, inline: bool) -> Any:
    """Return a prompt whose images are parts of their turns: `inline` as data URLs, or else as paths in the cache."""

    def part_of(key: str) -> dict[str, Any]:
        if inline:
            return {"type": "image_url", "image_url": {"url": data_url(key)}}
        return {"type": "image", "path": str(path_of(key))}

    if not keys_in(prompt):
        return prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [turn | {"content": as_parts(turn["content"], part_of)} if keys_in([turn]) else turn for turn in turns]


def keys_in(prompt: Any) -> list[str]:
    """Return the keys of the images in a text or a list of turns, in order."""
    texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
    return [key for text in texts if "\ufdd4" in text for key in MARK.findall(text)]


class Spelling(NamedTuple):
    """How a processor writes one image into a prompt."""

    text: str
    tokens: int  # that the image's features replace


@dataclass(frozen=True)
class Vision:
    """A model's processor, by what is needed to load it. It is loaded when the first image is met."""

    source: str
    loading: str  # the options of `from_pretrained`, as JSON
    options: str  # `model.processor_kwargs`, likewise
    token: int  # the id that an image's features replace
    files: str  # a hash of the processor's files

    @cached_property
    def identity(self) -> str:
        return key_of(f"{self.files} {self.options} {self.token}".encode())

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return _processor(self).image_token

    def inputs(self, keys: list[str]) -> dict[str, Any]:
        """Return what the processor makes of a text that holds only these images."""
        text, images = self.placeholder * len(keys), [opened(key) for key in keys]
        return dict(_processor(self)(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))

    def spelling(self, key: str) -> Spelling:
        """Return the text that takes an image's place. It depends only on the image's size."""
        return _spelling(self, key)

    def stand_in_ids(self, key: str) -> list[int]:
        """Return the negative ids that stand for an image's tokens, so that rows differ where their images do."""
        seed = int(key_of(f"{self.identity} {key}".encode()), 16)
        return (-np.random.default_rng(seed).integers(1, 2**31, self.spelling(key).tokens)).tolist()


class Image(NamedTuple):
    """One image of a prompt."""

    key: str
    vision: Vision


_by_size: dict[tuple[Vision, tuple[int, int]], Spelling] = {}


@lru_cache(maxsize=4096)
def _spelling(vision: Vision, key: str) -> Spelling:
    size = opened(key).size
    if (vision, size) not in _by_size:
        ids = vision.inputs([key])["input_ids"][0].tolist()
        text = _processor(vision).tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        _by_size[vision, size] = Spelling(text, ids.count(vision.token))
    return _by_size[vision, size]


@cache
def _processor(vision: Vision) -> Any:
    from transformers import AutoProcessor

    options = json.loads(vision.options)
    try:
        processor = AutoProcessor.from_pretrained(vision.source, **json.loads(vision.loading), **options)
    except ImportError as error:
        raise UserError(
            f"The processor of '{vision.source}' lacks a package. {INSTALL}\n({str(error).strip()[:200]})"
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the processor of '{vision.source}': {' '.join(str(error).split())[:300]}"
        ) from None
    if not hasattr(processor, "image_processor"):
        raise UserError(f"'{vision.source}' has no processor for images.")
    if unknown := [
        name for name in options if not any(hasattr(part, name) for part in (processor, processor.image_processor))
    ]:
        raise UserError(f"model.processor_kwargs sets {unknown[0]}, which the processor does not have.")
    return processor
