"""The run folder's `metrics.csv`, which a resumed run continues."""

import csv
import io
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_align._core import disk
from lit_align._core.metrics_csv import read_rows
from lit_align._core.ranks import is_first_rank
from lit_align._core.secrets import without_secrets
from lit_align._lightning.run_folder import claim_version, log_of


class ResumedLog(NamedTuple):
    """The log of the run that is resumed."""

    checkpoint: Path
    step: int
    last_validation: int  # the step under which the checkpoint's last validation was logged

    def rows(self) -> list[dict[str, str]]:
        """Return the rows from before the checkpoint. The later ones will be logged again."""
        return [row for row in read_rows(log_of(self.checkpoint)) if int(row["step"]) <= self._last_step(row)]

    def _last_step(self, row: dict[str, str]) -> int:
        validates = any(value and name.startswith("val/") for name, value in row.items())
        return self.last_validation if validates else self.step - 1


class RunLogger(CSVLogger):
    """A CSV logger that can continue a file, which Lightning's deletes.

    It writes nothing before its first row, so a resume that is refused, or has no step left, changes nothing.
    """

    def __init__(self, root: Path, version: int | str | None, earlier: ResumedLog | None) -> None:
        super().__init__(root.parent, root.name)
        self._number, self._earlier = version, earlier
        self._hparams: dict[str, Any] = {}
        self._names: list[str] = []  # of the file's columns, once it is ours

    @property
    def version(self) -> int | str:
        if self._number is None:
            self._number = claim_version(Path(self.root_dir)) if is_first_rank() else 0
        return self._number

    @property
    def experiment(self) -> Self:  # type: ignore[override]
        return self

    def log_hyperparams(self, params: Any = None) -> None:
        self._hparams |= without_secrets(dict(params or {}))

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        row = {name: float(value) if hasattr(value, "item") else value for name, value in metrics.items()}
        path, row["step"] = Path(self.log_dir, "metrics.csv"), step
        if self._hparams and ("train/loss" in metrics or not (path.parent / "hparams.yaml").exists()):
            with disk.replacing(path.parent / "hparams.yaml") as staged:
                save_hparams_to_yaml(staged, self._hparams)
            self._hparams = {}
        if row.keys() <= set(self._names):
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._names).writerow(row)
        elif self._names:
            self._rewrite(path, [*read_rows(path), row])
        else:
            self._rewrite(path, [*(self._earlier.rows() if self._earlier else ()), row])

    def _rewrite(self, path: Path, rows: list[dict[str, Any]]) -> None:
        self._names, text = sorted({name for row in rows for name in row}), io.StringIO()
        writer = csv.DictWriter(text, self._names)
        writer.writeheader()
        writer.writerows(rows)
        disk.write_text(path, text.getvalue())

    def save(self) -> None:
        """Each row is written as it comes."""
