"""Writes the reference pages from the docstrings and the settings' declarations: python -m scripts.reference"""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from docstring_parser import parse

from lit_align._cli import help
from lit_align._cli.flags import COMMANDS
from lit_align._data.settings import declared

DOCS = Path(__file__).parent.parent / "docs"
_MADE = "<!-- Made by `python -m scripts.reference`. Change the docstrings, and run it again. -->"
_MODULES = ("lit_align", "lit_align.callbacks", "lit_align.losses", "lit_align.metrics", "lit_align.strategies")
_SECTIONS = {"AlignmentModule": "model", "PreferenceDataModule": "data", "Report": "report"}
_METHODS = {
    "AlignmentModule": ("compute_loss", "score", "generate", "save_pretrained", "load_from_checkpoint"),
    "Loss": ("reward",),
    "PairedMetrics": ("update",),
    "RewardAUROC": ("update",),
    "UnpairedMetrics": ("update",),
}


def pages() -> dict[str, str]:
    """Return the text of each reference page, by its file's name."""
    parts = {"settings.md": _settings(), "python.md": _python()}
    return {name: "\n\n".join([_MADE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


def _settings() -> Iterator[str]:
    yield "# Settings and commands"
    yield (
        "Give a setting as a flag, such as `--data.train log.jsonl`, or under its section in a config file. In Python, "
        "the sections are the arguments of `AlignmentModule`, `PreferenceDataModule`, `Report` and Lightning's "
        "`Trainer`, whose main ones are listed here."
    )
    sections = {
        "model": help._settings("model"),
        "data": {f"data.{each.name}": help._with_default(each.metadata["help"], each.default) for each in declared()},
        "report": help._settings("report"),
        "trainer": {f"trainer.{name}": text for name, text in help._TRAINER.items()},
    }
    for name, keys in sections.items():
        yield from (f"## {name}", _table("setting", keys))
    yield "## Commands"
    shown: dict[tuple[str, str], str] = {}  # the first command that has each flag
    for name, (summary, flags) in COMMANDS.items():
        own, borrowed = {}, []
        for flag, declaration in flags.items():
            if shown.setdefault((flag, declaration.help), name) == name:
                own[f"--{flag}"] = help._with_default(declaration.help, declaration.default)
            else:
                borrowed.append(f"`--{flag}`")
        yield f"### {name}"
        yield f"{summary} It takes {', '.join(borrowed)} from above." if borrowed else summary
        if own:
            yield _table("flag", own)


def _python() -> Iterator[str]:
    yield "# Python names"
    yield "These names are public. [In your own Lightning project](embedding.md) shows them at work."
    for module in map(importlib.import_module, _MODULES):
        yield f"## {module.__name__}"
        for name in module.__all__:
            member = getattr(module, name)
            yield f"### {name}"
            if section := _SECTIONS.get(name):
                yield f"{_description(member)} It takes the [`{section}` settings](settings.md#{section})."
            elif module.__name__ == "lit_align.strategies":  # their many arguments are Lightning's
                yield _description(member)
            else:
                yield from _described(name, member)
            for method in _METHODS.get(name, ()):
                yield from _described(f"{name}.{method}", getattr(member, method))


def _described(name: str, member: Any) -> Iterator[str]:
    """Yield a class's or a function's call, its description and a table of its arguments."""
    parameters = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    call = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    yield f"```python\n{name}{call}\n```"
    if description := _description(member):
        yield description
    if arguments := parse(inspect.getdoc(member) or "").params:
        yield _table("argument", {each.arg_name: each.description or "" for each in arguments})


def _description(member: Any) -> str:
    return re.split("Args:|Attributes:", inspect.cleandoc(member.__doc__ or ""))[0].strip()


def _table(heading: str, texts: Mapping[str, str]) -> str:
    rows = [f"| `{name}` | {_cell(text)} |" for name, text in texts.items()]
    return "\n".join([f"| {heading} | meaning |", "|---|---|", *rows])


def _cell(text: str) -> str:
    return re.sub(r"\s+", " ", text).replace("|", r"\|")


if __name__ == "__main__":
    for file, content in pages().items():
        (DOCS / file).write_text(content, encoding="utf-8")
