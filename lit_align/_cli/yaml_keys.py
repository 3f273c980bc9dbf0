"""Refuses YAML in which one key hides another. A loader keeps the last of them and says nothing."""

import os
from collections.abc import Iterator
from pathlib import Path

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
    try:
        clashes = list(_clashes(yaml.compose(text, yaml.SafeLoader), set()))
    except yaml.YAMLError:
        return  # a chat template is no YAML, and the parser names any other mistake
    for first, second in clashes:
        if first == second:
            raise UserError(f"The key {first} stands twice in one mapping of {where}. Keep one, or rename one.")
        raise UserError(f'YAML reads the keys {first} and {second} in {where} as one. Quote them: "{second}".')


def _clashes(node: yaml.Node | None, visited: set[int]) -> Iterator[tuple[str, str]]:
    """Yield the spellings of each two keys that are equal, anywhere below the node."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _clashes(item, visited)
    if not isinstance(node, yaml.MappingNode):
        return
    spellings: dict[object, str] = {}
    for key, value in node.value:
        yield from _clashes(value, visited)
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        meaning = yaml.constructor.SafeConstructor().construct_object(key)
        if meaning in spellings:
            yield spellings[meaning], key.value
        spellings[meaning] = key.value
