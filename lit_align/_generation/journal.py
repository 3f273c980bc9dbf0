"""The finished part of a job, kept so that no reply is generated or paid for twice."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    """A file of results by key, with one line for each. Several threads may add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.known: dict[str, Any] = {}
        self._writing = threading.Lock()
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError):  # a kill may have cut a line short
                self.known.update(json.loads(line))

    def add(self, key: str, result: Any) -> None:
        """Store a result, in place of an earlier one of that key."""
        self.known[key] = result
        with self._writing, self.path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps({key: result}))
