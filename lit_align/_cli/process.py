"""One rank's process: what it prints, and how it ends."""

import argparse
import gc
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_align._cli import commands
from lit_align._cli.mistakes import in_lightnings_words, missing_package
from lit_align._cli.terminal import printable, quiet_libraries
from lit_align._core.disk import is_disk_full
from lit_align._core.errors import UserError
from lit_align._core.ranks import end_with_process, is_first_rank
from lit_align._lightning.memory import out_of_memory

_PARENT = "LIT_ALIGN_PARENT"


def run(arguments: list[str]) -> None:
    _end_with_parent()
    quiet_libraries()
    gc.freeze()  # what is imported by now lives to the end, and each full collection would walk it again
    try:
        commands.run(arguments)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # which Lightning turns into exit code 1
            _leave(130, "\nInterrupted.\n")
        if not stop.code or not _distributed():
            raise
        _leave(stop.code if isinstance(stop.code, int) else 1, "")
    except KeyboardInterrupt:
        _leave(130, "Interrupted.\n")
    except Exception as error:
        if remedies := out_of_memory(error):
            _leave(1, f"\nerror: {remedies}\n", common=False)
        if isinstance(error, torch.OutOfMemoryError | MemoryError):  # in a command that has no Trainer
            remedy = "Lower data.max_tokens or data.max_length, set model.quantize, or use a larger machine."
            _leave(1, f"\nerror: Out of memory. {remedy}\n({str(error)[:300]})\n", common=False)
        mistake = mistake_in(error)
        _leave(1, f"\nerror: {mistake}\n" if mistake else traceback.format_exc(), common=bool(mistake))


def mistake_in(error: BaseException) -> BaseException | None:
    """The parser wraps what constructors raise."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UserError):
            return cause
        if isinstance(cause, ImportError) and (remedy := missing_package(str(cause))):
            return UserError(remedy)
        cause = cause.__cause__
    if is_disk_full(error):
        return UserError(f"The disk is full, or a quota is used up: {' '.join(str(error).split())[:300]}")
    if remedy := in_lightnings_words(error):
        return UserError(remedy)
    return error if isinstance(error, argparse.ArgumentError | MisconfigurationException) else None


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _leave(code: int, message: str, *, common: bool = True) -> NoReturn:
    message = printable(message)
    if not _distributed():
        sys.stderr.write(message)
        sys.exit(code)
    import psutil

    if common and not is_first_rank():
        time.sleep(3)  # if rank 0 has the same to say, it ends us before we repeat it
    sys.stdout.flush()
    print(message, end="", file=sys.stderr, flush=True)
    if not common:
        time.sleep(1)  # ours may only be the echo of another rank's error: let that one be printed
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)  # a normal exit tears down the process group, which waits for ranks that will not come


def _end_with_parent() -> None:
    """Lightning's first rank watches the ones that it starts, but nothing tells them when it is killed."""
    parent = os.getppid()
    if os.environ.get(_PARENT) == str(parent):
        end_with_process(parent)
    os.environ[_PARENT] = str(os.getpid())
