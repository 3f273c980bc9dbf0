"""Finds a row's images, stores them, and leaves a mark for each in its text."""

import base64
import binascii
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_align._core import images, storage
from lit_align._core.errors import UserError
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import Fields
from lit_align._data.formats.example import BadRow, Example, quote
from lit_align._data.formats.limits import MAX_DEPTH, MAX_IMAGE_BYTES, MAX_PIXELS
from lit_align._data.formats.turns import looks_like_turns

TAG = "<image>"
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "path", "url", "base64")
_WITH_PROMPTS = (
    "prompt",
    "messages",
    "question",
    "instruction",
    "input",
    "history",
    "chosen",
    "rejected",
    "output_a",
    "output_b",
    "completion",
)


class RowImages:
    """The images of one row. Relative paths start at `folder`."""

    def __init__(self, fields: Fields, folder: Path, file: int) -> None:
        self._fields = fields
        self._folder = folder
        self._file = file  # the number of the data file
        self._listed: list[str] = []  # the marks of the `images` column
        self._placed = False
        if fields.holds_something("images"):
            given = decoded(fields.take_unchecked("images"))
            self._listed = [self._mark(each) for each in (given if isinstance(given, list | tuple) else [given])]
        for name in _WITH_PROMPTS:
            fields.rewrite(name, self._with_marks)

    def _with_marks(self, value: Any) -> Any:
        """Return a column's value with its images as marks. Tags and empty parts take the listed images in order."""
        if self._fields.in_table and looks_like_turns(value) and "image" in value:
            value = decoded(value)
        waiting = iter(self._listed)
        marked = self._marked(value, waiting, depth=0)
        left = len(list(waiting))
        if 0 < left < len(self._listed):
            raise BadRow(
                f"the row has {len(self._listed)} images, and its text has a place for {len(self._listed) - left}"
            )
        return marked

    def _marked(self, value: Any, waiting: Iterator[str], depth: int) -> Any:
        if depth > MAX_DEPTH:
            return value
        if isinstance(value, str):
            return re.sub(TAG, lambda _: self._next(waiting), value) if self._listed else value
        if isinstance(value, list):
            return [self._marked(item, waiting, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            return value
        if isinstance(value.get("type"), str) and value["type"] in _PART_TYPES:
            key = next((key for key in _PART_KEYS if value.get(key) is not None), None)
            given = key and (f"data:;base64,{value[key]}" if key == "base64" else value[key])
            return {"type": "text", "text": self._mark(given) if key else self._next(waiting)}
        return {key: self._marked(item, waiting, depth + 1) for key, item in value.items()}

    def _next(self, waiting: Iterator[str]) -> str:
        self._placed = True
        if mark := next(waiting, None):
            return mark
        raise BadRow(f"the text has a place for more images than the row's {len(self._listed)}")

    def placed_in(self, example: Example) -> Example:
        """Return the example with images that its text has no place for at the start of its first question."""
        if any(images.keys_in(reply) for reply in example.completions):
            raise BadRow("a reply holds an image, and a model can only read those")
        marks = "" if self._placed else "".join(self._listed)
        if not marks or not example.is_chat:
            return example._replace(prompt=marks + example.prompt) if marks else example
        first = next((at for at, turn in enumerate(example.prompt) if turn["role"] == "user"), None)
        if first is None:
            raise BadRow("the row has images, and no turn of the user to show them in")
        prompt = list(example.prompt)
        prompt[first] = prompt[first] | {"content": marks + prompt[first]["content"]}
        return example._replace(prompt=prompt)

    def _mark(self, given: Any) -> str:
        content = self._content(given)
        if not images.path_of(images.key_of(content)).is_file():
            _check(content)
        key = images.store(content)
        self._fields.note("image", key)
        return images.mark_of(key)

    def _content(self, given: Any) -> bytes:
        """Return the bytes of an image file."""
        if isinstance(given, Mapping):  # as `datasets` stores an image, or OpenAI names one
            given = given.get("bytes") or given.get("path") or given.get("url")
        if isinstance(given, bytes):
            return given
        if hasattr(given, "save"):  # of pillow
            buffer = io.BytesIO()
            given.save(buffer, "TIFF" if given.mode == "CMYK" else "PNG", exif=given.getexif())
            return buffer.getvalue()
        if not isinstance(given, str | Path) or not str(given):
            raise BadRow(f"expected an image's path, bytes or data URL, and found {quote(given)}")
        if found := re.match(r"data:[^,]*;base64,", str(given)):
            try:
                return base64.b64decode(str(given)[found.end() :])
            except binascii.Error:
                raise BadRow("an image's data URL is not base64") from None
        name = str(given).removeprefix("file://")
        if "://" in name:
            raise BadRow(
                f"the image {quote(name)} is an address, which is never fetched; download it, and give its path"
            )
        content = read_file(self._folder, name)
        self._fields.note("image file", (self._file, name, content and images.key_of(content)))
        if content is None:
            raise BadRow(f"the image {quote(name)} is no file of at most {MAX_IMAGE_BYTES:,} bytes that can be read")
        return content


def read_file(folder: Path, name: str) -> bytes | None:
    """Return an image file's content, or None. Beside data in a bucket, it lies in that bucket."""
    try:
        path = storage.fetched(Path(os.path.normpath(folder / name)) if storage.is_remote(folder) else folder / name)
        return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_IMAGE_BYTES else None
    except (OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        return None


def _check(content: bytes) -> None:
    """Refuse an image that is damaged, or too large to decode."""
    try:
        from PIL import Image
    except ImportError:
        raise UserError(f"The data holds images, which need pillow. {images.INSTALL}") from None
    too_large = BadRow(f"an image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"))
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = str(error).partition(" <_io")[0]
        raise BadRow(f"an image is damaged, or is no PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file ({cause})") from None
