"""The settings of a report."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from lit_align._core.errors import UserError
from lit_align._core.plain_values import plain_settings
from lit_align._generation.judge import JudgeFunction, JudgeSettings


@dataclass(kw_only=True, eq=False)
class Options:
    """The arguments of `Report`, whose docstring describes them."""

    prompts: int = 200
    temperature: float = 1.0
    max_new_tokens: int | None = None
    judge: str | JudgeFunction | None = None
    judge_label: str | None = None
    max_rows: int | None = None
    require: Literal["not_worse", "better", "none"] = "not_worse"
    retain: Any = None
    judge_length: Literal["control", "keep"] = "control"
    judge_model: str | None = None
    judge_rubric: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("prompts", 0), ("temperature", 0), ("max_new_tokens", 1), ("max_rows", 1)):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise UserError(f"report.{name} must be at least {least}, not {value}.")
        for name, choices in (("require", ("not_worse", "better", "none")), ("judge_length", ("control", "keep"))):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"report.{name} must be one of {', '.join(choices)}, not {value!r}.")
        if self.judge and not self.prompts:
            raise UserError("A judge needs replies to read. Set report.prompts above 0, or leave report.judge out.")
        JudgeSettings.of(self)

    def plain(self) -> dict[str, Any]:
        """Return the settings as report.json holds them."""
        judge = JudgeSettings.of(self)
        given = {each.name: getattr(self, each.name) for each in fields(Options)}
        return given | {"judge": judge and judge.name, "retain": plain_settings(self.retain)}
