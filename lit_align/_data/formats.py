"""Recognises a row's format."""

from typing import Any

from lit_align._data.example import Example


class Parser:
    first_columns = ""
    is_header = None

    def __init__(self, columns: Any, threshold: float | None, *, chat: bool) -> None:
        pass

    def remarks(self) -> list[str]:
        return []

    def parse(self, row: Any) -> tuple[str, list[Any]]:
        if "chosen" in row:
            return "TRL pairs", [Example(row["prompt"], (row["chosen"], row["rejected"]))]
        return "TRL unpaired", [Example(row["prompt"], (row["completion"],), row["label"] > 0)]
