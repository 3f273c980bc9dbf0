"""What `--config` names: a local file, or else a config that we ship."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from lit_align._core.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # in an installed package, and in a clone


def shipped() -> dict[str, Path]:
    """Return our configs by their names, such as kto_zero2 and recipes/zephyr_dpo."""
    folder = next(filter(Path.is_dir, _FOLDERS))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in sorted(folder.rglob("*.yaml"))}


def located(given: str) -> str:
    """Return the file of the shipped config of that name. A local file, or settings as text, stay as they are."""
    if not re.fullmatch(r"(\./)?\w[\w./-]*", given) or (os.path.exists(given) and not os.path.isdir(given)):
        return given
    name = given.removeprefix("./").removeprefix("configs/").removesuffix(".yaml")
    configs = shipped()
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
