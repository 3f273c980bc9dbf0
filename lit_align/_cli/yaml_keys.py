"""Refuses YAML in which one key hides another. A loader keeps the last of them and says nothing."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_align._core.errors import UserError


def refuse_repeated(arguments: list[str]) -> None:
    """Raise if a config file or an inline mapping among the arguments has two keys that YAML reads as one."""
    for argument in arguments:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if value.endswith((".yaml", ".yml")) and os.path.isfile(value):
            _check(Path(value).read_bytes(), value)
        elif value.lstrip().startswith("{"):
            _check(value, "the command line")


def _check(text: str | bytes, where: str) -> None:
    class Checking(yaml.SafeLoader):
        """A loader that looks at each mapping's keys as it reads them."""

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            spellings: dict[object, str] = {}
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                    continue
                meaning = self.construct_object(key)
                if meaning in spellings:
                    raise UserError(_clash(spellings[meaning], key.value, where))
                spellings[meaning] = key.value
            return node

    with suppress(yaml.YAMLError):  # a chat template is no YAML, and the parser names any other mistake
        yaml.compose(text, Checking)


def _clash(first: str, second: str, where: str) -> str:
    if first == second:
        return f"The key {first} stands twice in one mapping of {where}. Keep one, or rename one."
    return f'YAML reads the keys {first} and {second} in {where} as one. Quote them: "{second}".'
