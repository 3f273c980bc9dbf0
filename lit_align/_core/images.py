"""Images: each is stored once under the hash of its bytes, and a text names it by a mark that holds that hash."""

import base64
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lit_align._core import disk
from lit_align._core.errors import UserError

MARK = re.compile("\ufdd4([0-9a-f]{32})\ufdd5")  # Unicode reserves these characters for a program's own use
INSTALL = "Run: pip install pillow torchvision num2words 'transformers>=5.18,<5.28'"
# Text that spells a mark gets `control_tokens.GUARD` behind its first character, which the tokenizer takes out again.
_SPELLED = "\ufdd4\ufdd0\ufdd1"
# Qwen's older names for the keys of `size`. Where a processor's file has them, they win.
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_THUMBNAIL = (192, 192)
_LOSSLESS_PIXELS = 2_000_000  # a larger image is sent as a JPEG
_SENT_BYTES = 10_000_000  # a larger file is too much for many servers


class UnusableImage(Exception):
    """Why a model's processor cannot take one image."""


def as_text(text: str) -> str:
    """Return a user's text so that nothing in it is taken for a mark."""
    return MARK.sub(lambda found: _SPELLED + found[0][1:], text)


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


def _file(key: str) -> Any:
    """Return an image's file as pillow opens it, with no pixel decoded yet."""
    from PIL import Image

    if not path_of(key).is_file():
        raise UserError("An image is gone from the cache, which was pruned while this job ran. Start it again.")
    return Image.open(io.BytesIO(path_of(key).read_bytes()))


def opened(key: str) -> Any:
    """Return an image as a person sees it: upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(_file(key))
    if image.mode.startswith(("I", "F")):  # one channel of more than 8 bits, which pillow would clip at 255
        levels = np.nan_to_num(np.asarray(image, np.float32))
        white = max(levels.max(), 1 if image.mode == "F" else 65535)
        image = Image.fromarray((levels.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # or saving it would write the file's metadata again
    return image


def _encoded(image: Any, format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=95)
    return buffer.getvalue()


def as_seen(key: str) -> bytes:
    """Return a PNG or JPEG file that shows any program what the model sees. That may be the image's own file."""
    file = _file(key)
    is_plain = file.format in ("PNG", "JPEG") and file.mode in ("RGB", "L") and not file.has_transparency_data
    if is_plain and not file.getexif() and path_of(key).stat().st_size <= _SENT_BYTES:
        return path_of(key).read_bytes()
    return _encoded(opened(key), "PNG" if file.width * file.height <= _LOSSLESS_PIXELS else "JPEG")


def data_url(key: str, *, thumbnail: bool = False) -> str:
    """Return an image as the model sees it, or a small JPEG of that, as a data URL."""
    if thumbnail:
        image = opened(key)
        image.thumbnail(_THUMBNAIL)
        content = _encoded(image, "JPEG")
    else:
        content = as_seen(key)
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def as_parts(text: str, part_of: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a text as a list of content parts. `part_of` makes an image's part from its key."""
    pieces = enumerate(MARK.split(text))
    return [part_of(piece) if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]


def with_parts(prompt: Any, *, inline: bool) -> Any:
    """Return a text or turns as they leave us. Images become parts: `inline` data URLs, or else paths in the cache."""

    def part_of(key: str) -> dict[str, Any]:
        if inline:
            return {"type": "image_url", "image_url": {"url": data_url(key)}}
        return {"type": "image", "path": str(path_of(store(as_seen(key))))}

    def content_of(text: str) -> Any:
        if not keys_in(text):
            return text.replace(_SPELLED, "\ufdd4")
        parts = as_parts(text, part_of)
        return [part | {"text": content_of(part["text"])} if "text" in part else part for part in parts]

    if isinstance(prompt, str) and not keys_in(prompt):
        return content_of(prompt)
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [turn | {"content": content_of(turn["content"])} for turn in turns]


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
        processor = _processor(self)
        try:
            return dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))
        except ValueError as error:
            width, height = images[0].size
            raise UnusableImage(f"the processor refuses an image of {width} by {height} pixels ({error})") from None

    @lru_cache(maxsize=4096)  # noqa: B019
    def spelling(self, key: str) -> Spelling:
        """Return the text that takes an image's place. It depends only on the image's size."""
        size = opened(key).size
        if (self, size) not in _by_size:
            ids = self.inputs([key])["input_ids"][0].tolist()
            text = _processor(self).tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            _by_size[self, size] = Spelling(text, ids.count(self.token))
        return _by_size[self, size]

    def stand_in_ids(self, key: str) -> list[int]:
        """Return the negative ids that stand for an image's tokens, so that rows differ where their images do."""
        seed = int(key_of(f"{self.identity} {key}".encode()), 16)
        return (-np.random.default_rng(seed).integers(1, 2**31, self.spelling(key).tokens)).tolist()


class Image(NamedTuple):
    """One image of a prompt."""

    key: str
    vision: Vision


_by_size: dict[tuple[Vision, tuple[int, int]], Spelling] = {}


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
    known = {*dir(processor), *dir(processor.image_processor), *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := options.keys() - known:
        raise UserError(f"model.processor_kwargs sets {min(unknown)}, which the processor does not have.")
    for name in PIXEL_LIMITS:  # the tokenizer got the options too, and would pass these on in a deprecated way
        processor.tokenizer.init_kwargs.pop(name, None)
    return processor
