"""Finds a row's images, stores them, and leaves a mark for each in its text."""

import base64
import io
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_align._core import images, remote
from lit_align._core.errors import UserError
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import PAIRED, Fields, is_known, normalized
from lit_align._data.formats.dialects import with_plain_keys
from lit_align._data.formats.example import BadRow, Example, Text, quote
from lit_align._data.formats.limits import MAX_DEPTH, MAX_IMAGE_BYTES, MAX_PIXELS, Unreadable
from lit_align._data.formats.turns import looks_like_turns
from lit_align._data.settings import DataSettings

TAG = "<image>"
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "path", "url", "base64", "data", "source")
_IMAGE_COLUMN = re.compile(r"(input_)?(image|img|picture|photo|screenshot)s?_?(path|file|(file_?)?name|url|bytes)?s?")
_IMAGE_VALUE = re.compile(r"(?i)data:image/|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif)(\?.*)?$")
# Starts a mark while its row is read. No row can hold it, so a mark that the row's own text spells is told apart.
_NEW_MARK = f"\ufdd4{uuid.uuid4()}"
_LONGEST_NAME = 1000  # a longer text may be an image itself
_WITH_PROMPTS = ("prompt", "messages", "question", "instruction", "input", "history", *PAIRED, "completion")


class RowImages:
    """The images of one row. Relative paths start at `folder`. For a model that takes none, the row stays as it is."""

    def __init__(self, fields: Fields, folder: Path, file: int, settings: DataSettings, *, takes_images: bool) -> None:
        self._fields = fields
        self._folder = folder
        self._root = settings.image_root
        self._file = file  # the number of the data file
        self._listed: list[str] = []  # the marks of the `images` column
        self._placed = False
        self._takes_images = takes_images
        self._mapping = settings.columns or {}
        if not takes_images:
            return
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
            if not key:
                return {"type": "text", "text": self._next(waiting)}
            return {"type": "text", "text": self._mark(value if key in ("base64", "data") else value[key])}
        if given := _typed_by_media(value):
            return {"type": "text", "text": self._mark(given)}
        return {key: self._marked(item, waiting, depth + 1) for key, item in value.items()}

    def _next(self, waiting: Iterator[str]) -> str:
        self._placed = True
        if mark := next(waiting, None):
            return mark
        raise BadRow(f"the text has a place for more images than the row's {len(self._listed)}")

    def placed_in(self, example: Example) -> Example:
        """Return the example with a mark for each of the row's images, and no other."""
        example = self._with_listed(example)
        replies = tuple(map(_finished, example.completions))
        if any(map(images.keys_in, replies)):
            raise BadRow("a reply holds an image, and a model can only read those")
        prompt = _finished(example.prompt)
        if "images" not in self._mapping:
            self._refuse_other_column(prompt)
        return example._replace(prompt=prompt, completions=replies)

    def _refuse_other_column(self, prompt: Text) -> None:
        """Refuse a prompt that would be trained without its image, which lies in a column that we do not read."""
        for column, value in self._fields.row.items():
            if is_known(column) or column in self._mapping.values() or not _is_image(value):
                continue
            is_wanted = TAG in str(prompt) or (self._takes_images and _IMAGE_COLUMN.fullmatch(normalized(column)))
            if is_wanted and not images.keys_in(prompt):
                raise UserError(
                    f"The column {column!r} seems to hold this row's image, and is not read. Set data.columns: "
                    f"{{images: {column}}}, or {{images: null}} if the text stands without it."
                )

    def _with_listed(self, example: Example) -> Example:
        """Return the example with images that its text has no place for at the start of its first question."""
        marks = "".join(self._listed)
        if self._placed or not marks:
            return example
        if not example.is_chat:
            return example._replace(prompt=marks + example.prompt)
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
        self._fields.seen["image", key] += 1
        return f"{_NEW_MARK}{key}\ufdd5"

    def _content(self, given: Any) -> bytes:
        """Return the bytes of an image file."""
        if isinstance(given, Mapping):  # as `datasets`, OpenAI, Anthropic or LangChain give an image
            if isinstance(text := given.get("base64") or given.get("data"), str):
                return self._content(text if text.startswith("data:") else f"data:;base64,{text}")
            given = given.get("bytes") or given.get("path") or given.get("url")
        if isinstance(given, bytes):
            return given
        if hasattr(given, "save"):  # of pillow
            return _saved(given)
        if not isinstance(given, str | Path) or not str(given):
            raise BadRow(f"expected an image's path, bytes or data URL, and found {quote(given)}")
        if found := re.match(r"data:[^,]*;base64,", str(given)):
            return _decoded(str(given)[found.end() :])
        name = str(given).removeprefix("file://")
        if "://" in name:
            raise BadRow(
                f"the image {quote(name)} is an address, which is never fetched; download it, and give its path"
            )
        path = path_inside(self._root, self._folder, name)
        content = read_file(path) if path else None
        self._fields.seen["image file", (self._file, name, content and images.key_of(content))] += 1
        if path is None:
            raise BadRow(
                f"the image {quote(name)} lies outside data.image_root, which is the data's folder by default; "
                "set it to a folder that holds the images"
            )
        if content is None:
            raise BadRow(f"the image {quote(name)} is no file of at most {MAX_IMAGE_BYTES:,} bytes that can be read")
        return content


def _finished(text: Text) -> Text:
    """Return a text or turns in which the new marks are the only ones."""
    if isinstance(text, str):
        return images.as_text(text).replace(_NEW_MARK, "\ufdd4")
    return [turn | {"content": _finished(turn["content"])} if "\ufdd4" in turn["content"] else turn for turn in text]


def _typed_by_media(block: Mapping[str, Any]) -> Any:
    """Return the image of a block that says so by its media type, as in OpenTelemetry, Gemini and Bedrock."""
    plain = with_plain_keys(dict(block), "source")
    is_image = any(str(plain.get(key)).startswith("image") for key in ("modality", "mime_type", "media_type"))
    if not is_image and not ("bytes" in plain and plain.get("format") in ("png", "jpeg", "gif", "webp")):
        return None
    data = plain.get("content", plain.get("data", plain.get("bytes")))
    if isinstance(data, str) and not data.startswith("data:"):
        return {"base64": data}
    return data or plain.get("uri", plain.get("url"))


def _is_image(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    is_named = isinstance(value, str) and bool(_IMAGE_VALUE.match(value[:4096]))
    return is_named or isinstance(value, bytes | Unreadable) or hasattr(value, "getexif")


def by_path(value: Any) -> Any:
    """Return a raw row, or a value in one, with each image that it holds replaced by that one's path in the cache."""
    if isinstance(value, Mapping):
        return {key: by_path(item) for key, item in value.items()}
    if isinstance(value, list):
        return [by_path(item) for item in value]
    with suppress(BadRow):
        if isinstance(value, str) and len(value) > _LONGEST_NAME:  # a data URL, or bare base64
            content = _decoded(value.rpartition(";base64,")[2])
        else:
            content = _saved(value) if hasattr(value, "save") else value
        if isinstance(content, bytes) and (path := images.path_of(images.key_of(content))).is_file():
            return str(path)
    return value


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow("an image's data URL is not base64") from None


def _saved(image: Any) -> bytes:
    """Return a pillow image as a file."""
    buffer = io.BytesIO()
    image.save(buffer, "TIFF" if image.mode == "CMYK" else "PNG", exif=image.getexif())
    return buffer.getvalue()


def path_inside(root: str | None, folder: Path, name: str) -> Path | None:
    """Return where a name leads from the folder, with links followed, or None if that is outside `data.image_root`."""
    try:
        path = (folder / name).resolve()
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a name that no file can have
        return None
    is_chained = remote.is_copy(path) and "::" in name  # fsspec would read that as a second address
    is_inside = path.is_relative_to((remote.located(root) if root else folder).resolve())
    return path if is_inside and not is_chained else None


def read_file(path: Path) -> bytes | None:
    """Return an image file's content, or None. Beside data in a bucket, it lies in that bucket."""
    try:
        remote.fetched(path, lambda file: file == path)  # a folder's files are not wanted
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
