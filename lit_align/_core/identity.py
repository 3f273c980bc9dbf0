"""Hashes that say whether an input is still the same. A store's key is the hash of the inputs that it rests on."""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

_INSTALLED = re.compile(r"\b(site|dist)-packages\b")
_PACKAGE = Path(__file__).parent.parent


def hash_of(parts: Any) -> str:
    """Return a hash of plain values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def hash_of_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' content, wherever they lie."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()


def hash_of_user_code() -> str:
    """Return a hash of every loaded module that is neither Python's, an installed package's, nor ours."""
    theirs = (sysconfig.get_path("stdlib"), str(_PACKAGE) + os.sep)
    files = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    candidates = [file for file in files if not file.startswith(theirs) and not _INSTALLED.search(file)]
    own = [Path(file) for file in candidates if file.endswith(".py") and os.path.isfile(file)]
    return hash_of(sorted(hash_of_files([file]) for file in own))
