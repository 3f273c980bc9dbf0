"""The settings that decide which rows there are, and their tokens."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_align._core.errors import UserError

_CHOICES = {
    "chat_format": ("auto", "chat", "plain"),
    "pairing": ("best_worst", "all"),
    "duplicates": ("keep", "majority"),
    "unrated": ("skip", "desirable"),
    "rating_covers": ("turn", "exchange"),
}
_MOST_TOKENS = 1_048_576  # in a row, for a model that states no limit of its own


@dataclass(frozen=True)
class DataSettings:
    """The settings that decide which rows there are, and their tokens."""

    train: Any = None
    val: Any = None
    test: Any = None
    val_fraction: float | None = None  # by default, as many prompts as a verdict needs
    max_length: int | None = None
    columns: Mapping[str, str | None] | None = None
    label_threshold: float | None = None
    skip_bad_rows: bool = False
    chat_format: str = "auto"
    day: str | None = None  # the date for a chat template that writes one. By default whenever its tokens were cached
    mix: Mapping[str, float] | None = None
    transform: Callable[[Any], Any] | str | None = None
    pairing: str = "best_worst"
    min_gap: float = 0.0
    duplicates: str = "keep"
    encoding: str | None = None
    unrated: str = "skip"
    rating_covers: str = "turn"
    slice_by: str | None = None
    hold_out_by: str | None = None
    hold_out_latest: str | None = None
    extra_columns: Sequence[str] | None = None
    image_root: str | None = None

    def __post_init__(self) -> None:
        for name in ("hold_out_by", "hold_out_latest"):
            if getattr(self, name) and self.val is not None:
                raise UserError(f"data.{name} has no effect beside data.val. Set one of the two to null.")
        if isinstance(self.extra_columns, str):
            raise UserError(f"data.extra_columns must be a list of names, as in [{self.extra_columns}].")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UserError(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if self.max_length is not None and self.max_length < 2:
            raise UserError(f"data.max_length must be at least 2, not {self.max_length}.")
        if not self.min_gap >= 0:
            raise UserError(f"data.min_gap must be at least 0, not {self.min_gap}.")
        for name, (*others, last) in _CHOICES.items():
            if getattr(self, name) not in (*others, last):
                raise UserError(f"data.{name} must be {', '.join(others)} or {last}, not {getattr(self, name)!r}.")

    def side_columns(self) -> dict[str, str]:
        """Return the columns that are read beside a row's text, each with the setting that names it."""
        named = {getattr(self, name): name for name in ("slice_by", "hold_out_by", "hold_out_latest")}
        named |= dict.fromkeys(self.extra_columns or (), "extra_columns")
        return {column: setting for column, setting in named.items() if column}

    def token_limit(self, model_positions: int | None) -> int:
        """Return the most tokens that a row may have, on a model with so many positions."""
        limits = [limit for limit in (self.max_length, model_positions) if limit]
        return min(limits, default=_MOST_TOKENS)

    def sources(self, role: str) -> dict[str, Any]:
        """What was given for "train", "val" or "test": under that key, or for named sets under "ROLE/NAME"."""
        import datasets

        value = getattr(self, role)
        if role == "test" or not isinstance(value, Mapping) or isinstance(value, datasets.DatasetDict):
            return {} if value is None else {role: value}
        if not value or not all(re.fullmatch(r"\w[\w.-]*", str(name)) and value[name] is not None for name in value):
            raise UserError(
                f"data.{role} as a mapping needs a name for each source, in letters, digits, dots and dashes, "
                f"as in {{chat: chat.jsonl, code: code.jsonl}}. Its keys are {list(value)}."
            )
        return {f"{role}/{name}": source for name, source in value.items()}

    @property
    def has_named_sets(self) -> bool:
        return any("/" in key for role in ("train", "val") for key in self.sources(role))

    def shares(self) -> list[float] | None:
        """`mix` in the order of the training sets, with a sum of 1."""
        if self.mix is None or self.train is None:
            return None
        names = [key.partition("/")[2] for key in self.sources("train")]
        mix = {str(name): share for name, share in self.mix.items()}
        if names == [""]:
            raise UserError("data.mix needs named training sets, as in data.train: {chat: a.jsonl, code: b.jsonl}.")
        if mix.keys() != set(names):
            raise UserError(f"data.mix must give a share to each of data.train's sets {names}, and names {list(mix)}.")
        if not all(isinstance(share, int | float) and 0 < share < math.inf for share in mix.values()):
            raise UserError(f"data.mix must give each set a share above 0, as in {{chat: 0.7, code: 0.3}}, not {mix}.")
        return [mix[name] / sum(mix.values()) for name in names]
