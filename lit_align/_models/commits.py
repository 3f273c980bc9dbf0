"""Pins each Hub model to the commit that it had when a run first looked, since its `main` may move."""

import re
from typing import Any

from lit_align._models.load import find_file, is_name, is_own, refresh


class Commits:
    """The commits of a module's Hub models. Checkpoints hold them."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}  # by "name@revision", as the user gave those
        self._folders: set[Any] = set()  # these have no commit. One in a bucket is downloaded once

    def pinned(self, source: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `model_kwargs` with the commit as their revision, if `source` is on the Hub."""
        if not is_name(source) or source in self._folders:
            return model_kwargs
        if is_own(source):
            refresh(source)
            self._folders.add(source)
            return model_kwargs
        name = f"{source}@{model_kwargs.get('revision') or 'main'}"
        if name not in self.by_name:
            config = find_file(source, "config.json", model_kwargs)
            config = config or find_file(source, "adapter_config.json", model_kwargs)
            found = config and re.search(r"/snapshots/([0-9a-f]{40})/", config.as_posix())
            if not found:
                return model_kwargs
            self.by_name[name] = found[1]
        return model_kwargs | {"revision": self.by_name[name]}
