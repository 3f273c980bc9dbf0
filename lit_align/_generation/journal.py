"""The finished part of a `sample` job, kept beside its output so that a stopped job can go on."""

import glob
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_align._core import storage
from lit_align._generation.scored_rows import Answered


class Journal:
    """A hidden file with one line for each chunk. Its name holds `key`, so a job with other settings starts anew."""

    def __init__(self, output: Path, key: str) -> None:
        self.output, self.path = output, output.with_name(f".{output.name}.{key}.journal")

    def open(self) -> int:
        """Return how many chunks are finished. A line that a kill cut short is dropped."""
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        with self.path.open("r+b") as file:
            sizes = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(sum(sizes))
        return len(sizes)

    def add(self, chunk: list[Answered]) -> None:
        with self.path.open("a", encoding="ascii") as file:
            print(json.dumps(chunk), file=file)

    def chunks(self) -> Iterator[list[Answered]]:
        """Yield the finished chunks."""
        with self.path.open(encoding="ascii") as file:
            yield from ([Answered(*entry) for entry in json.loads(line)] for line in file)

    def finish(self, rows: list[dict[str, Any]]) -> None:
        """Write the output, whole, and remove the journals of all attempts at it."""
        with storage.replacing(self.output) as staged, staged.open("w", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(row, ensure_ascii=False, default=str), file=file)
        for path in self.output.parent.glob(f".{glob.escape(self.output.name)}.{'?' * 32}.journal"):
            path.unlink()
