"""Finds what `--config` names, and refuses YAML in which one key hides another: a loader silently keeps the last."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_align._core.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # in an installed package, and in a clone


def located(given: str) -> str:
    """Return the file of our config of that name, such as kto_zero2. A local file, or settings as text, stay."""
    if not re.fullmatch(r"(\./)?\w[\w./-]*", given) or (os.path.exists(given) and not os.path.isdir(given)):
        return given
    name = given.removeprefix("./").removeprefix("configs/").removesuffix(".yaml")
    folder = next(filter(Path.is_dir, _FOLDERS))
    configs = {file.relative_to(folder).with_suffix("").as_posix(): file for file in sorted(folder.rglob("*.yaml"))}
    file = configs.get(name) or configs.get(f"recipes/{name}")
    if file is None:
        raise UserError(f"There is no config {given}, in {Path.cwd()} or among ours.{did_you_mean(name, configs)}")
    return str(file)


def replaced(arguments: list[str], change: Callable[[str], str]) -> list[str]:
    """Return the arguments with each value of `--config` changed."""
    result = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before in ("--config", "-c"):
            result.append(change(argument))
        elif argument.startswith("--config="):
            result.append("--config=" + change(argument.removeprefix("--config=")))
        else:
            result.append(argument)
    return result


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
