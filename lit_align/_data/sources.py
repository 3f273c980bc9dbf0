"""Finds what the user named as data."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

from lit_align._errors import UserError


class Source:
    def __init__(self, name: str, rows: list[Any]) -> None:
        self.name, self.files, self.rows = name, [name], rows

    def digest(self) -> str:
        return sha256(json.dumps(self.rows).encode()).hexdigest()

    def records(self, is_header: Any) -> Any:
        return ((0, line, row) for line, row in enumerate(self.rows, 1))


def open_source(value: Any, role: str) -> Source:
    if not isinstance(value, str | Path):
        return Source(f"data.{role}", list(value))
    path = Path(__file__).with_name("demo.jsonl") if value == "demo" else Path(value)
    if not path.is_file():
        raise UserError(f"data.{role}: there is no file {value}.")
    with path.open() as file:
        return Source(str(value), [json.loads(line) for line in file])
