"""What reaches the terminal or the log file: the libraries' warnings that matter, and no one's escape codes."""

import io
import logging
import os
import re
import sys
import warnings
from typing import Any, TextIO

SECONDS_BETWEEN_LINES = 30  # of progress, in a log file

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BAR_MOVE = re.compile(r"(\x1b\[A)+|\r")  # each is a write of its own

# Warnings about choices that we made on purpose, or that a user cannot act on.
_NOISE = (
    "does not have many workers",
    "Checkpoint directory .* exists and is not empty",
    "each worker will save a shard",
    "Only CUDA GPUs|GPU available but not used",
    "is smaller than the logging interval",
    "torch.distributed is disabled, unavailable or uninitialized",
    "inputs will be cast from",
    "FSDP2-wrapped module .* returned a view tensor",
    "Total length of `list` across ranks is zero",
    "fan_in_fan_out is set to False",
    "Using `DistributedSampler` with the dataloaders",
    "The dirpath has changed",
    "Be aware that when using `ckpt_path`",
    "Token indices sequence length is longer",  # we cut rows ourselves
    "`use_cache=True` is incompatible|Caching is incompatible with gradient checkpointing",
    "Setting `pad_token_id` to",
    "The attention mask is not set|We strongly recommend passing in an `attention_mask`",
    "generation flags are not valid",
    "Both `max_new_tokens`",
    "`loss_type=None` was set",
    "is deprecated",
)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a file's name or a row cannot steer the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class PlainStream:
    """A stream that passes on text alone. A progress bar may redraw itself on a terminal, and gets lines in a file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._terminal = stream, stream.isatty()

    def write(self, text: str) -> int:
        if _BAR_MOVE.fullmatch(text):
            self._stream.write(text if self._terminal else "")
        elif text.startswith("\r"):
            bar = printable(text[1:])
            self._stream.write(f"\r{bar}" if self._terminal else bar.strip() and f"{bar.strip()}\n")
        else:
            self._stream.write(printable(_COLOUR.sub("", text).replace("\r\n", "\n")))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def take_over() -> None:
    """Before the libraries are imported, since they keep the streams and the settings that they find."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr, a character that the stream lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_MININTERVAL", str(SECONDS_BETWEEN_LINES))
    sys.stderr = PlainStream(sys.stderr)
    if not sys.stdout.isatty():  # on a terminal, Lightning's tables and bars may use colour
        sys.stdout = PlainStream(sys.stdout)


class _AsWarning(logging.Handler):
    """Prints each of transformers' messages once, as our own are, though every rank loads a model twice."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from lit_align._core.ranks import is_first_rank

        text = _COLOUR.sub("", record.getMessage())
        if is_first_rank() and text not in self._seen and not re.search("|".join(_NOISE), text):
            self._seen.add(text)
            print(f"{record.levelname.lower()}: {printable(text)}", file=sys.stderr, flush=True)


def quiet_libraries() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.add_handler(_AsWarning())
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    for category in (FutureWarning, DeprecationWarning):
        warnings.filterwarnings("ignore", category=category)
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", f"(?s).*({pattern})")

    def plainly(message: Any, *_: Any, **__: Any) -> str:
        return f"warning: {printable(str(message))}\n"

    warnings.formatwarning = plainly
