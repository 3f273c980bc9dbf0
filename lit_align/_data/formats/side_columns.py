"""The columns that a row carries beside its text: a slice, a user, a time, or numbers for the loss."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any

from lit_align._data.formats.columns import normalized, value_at
from lit_align._data.formats.example import BadRow, quote
from lit_align._data.formats.labels import as_number
from lit_align._data.settings import DataSettings


class SideColumns:
    """Reads the columns that `slice_by`, `hold_out_by`, `hold_out_latest` and `extra_columns` name."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        named = [settings.slice_by, settings.hold_out_by, settings.hold_out_latest, *(settings.extra_columns or ())]
        self.names = list(filter(None, named))
        self._starts = {normalized(part) for name in self.names for part in (name, name.partition(".")[0])}

    def reads(self, column: str) -> bool:
        """Return whether one of the names is this column, or a path into it."""
        return normalized(column) in self._starts

    def values(self, row: Any, raw: Any) -> str | None:
        """Return the row's values as JSON, by setting. One that a transform has left out comes from the `raw` row."""
        if not self.names:
            return None
        rows = [each for each in (row, raw) if isinstance(each, Mapping)]

        def read(name: str | None) -> Any:
            found = (value_at(each, name) for each in rows if name)
            return next((value for value in found if value is not None and value == value and value != ""), None)

        settings = self._settings
        values = {
            "slice_by": _as_name(read(settings.slice_by)),
            "hold_out_by": _as_name(read(settings.hold_out_by)),
            "hold_out_latest": as_time(read(settings.hold_out_latest)),
            "extra_columns": {name: _as_finite(read(name), name) for name in settings.extra_columns or ()},
        }
        return json.dumps(values)


def _as_name(value: Any) -> str | None:
    """Return a value as text, so that 7 in one file and 7.0 or "7" in another are the same."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None else str(value).strip()[:200]


def as_time(value: Any, needed_by: str = "data.hold_out_latest") -> float | None:
    """Return a time in seconds. A number stays as it is."""
    if value is None:
        return None
    if (number := as_number(value)) is not None:
        return float(number)
    try:
        moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
    except ValueError:
        raise BadRow(f"{needed_by} needs a number or a time such as 2026-01-31T09:00, not {quote(value)}") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _as_finite(value: Any, name: str) -> float:
    number = value if isinstance(value, bool) else as_number(value if isinstance(value, int | float) else str(value))
    if number is None or not math.isfinite(number):
        raise BadRow(f"data.extra_columns names {name!r}, which must hold a finite number, and holds {quote(value)}")
    return float(number)
