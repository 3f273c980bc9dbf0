"""Our losses by their names in any letter case, with or without underscores: dpo, SimPO, apo_zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import _typehints

from lit_align import losses
from lit_align._core.errors import folded
from lit_align._core.patching import patched


@contextmanager
def in_any_case() -> Iterator[None]:
    """A name can stand in a flag, a config or another loss's arguments, and the parser's look-up alone sees all."""
    by_fold, resolve = {folded(name): name for name in losses.__all__}, _typehints.resolve_class_path_by_name

    def resolve_loss(base: Any, name: str) -> str:
        path = resolve(base, name)
        if path == name and isinstance(base, type) and issubclass(base, losses.Loss):
            return resolve(base, by_fold.get(folded(name), name))
        return path

    with patched(_typehints, "resolve_class_path_by_name", resolve_loss):
        yield
