"""The name that `save_pretrained` passes on."""

import os


def located(name: str | os.PathLike) -> str | os.PathLike:
    return name
