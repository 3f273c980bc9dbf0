"""What `--help` prints. The settings' docstrings are read from their source, since importing torch takes seconds."""

import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path

from lit_align import __version__
from lit_align._cli.flags import COMMANDS, OF_MANY_RUNS
from lit_align._data.settings import declared

_PACKAGE = Path(__file__).parent.parent
_TRAINER = {
    "max_epochs": "Passes over the data. By default 1, unless another limit is set.",
    "max_steps": "The most optimizer steps.",
    "max_time": "The longest time to train, as DD:HH:MM:SS.",
    "devices": "How many on each machine. By default every GPU.",
    "num_nodes": "How many machines.",
    "strategy": "ddp, deepspeed_stage_1, deepspeed_stage_2, deepspeed_stage_3 or fsdp2.",
    "precision": "By default bf16-mixed on a GPU that has it, and otherwise 32-true.",
    "accumulate_grad_batches": "Micro-steps in an optimizer step.",
    "gradient_clip_val": "The largest gradient norm. 0 turns clipping off. (default: 1.0)",
    "default_root_dir": "Where lightning_logs/version_N goes. By default here.",
    "logger": "Such as TensorBoardLogger or WandbLogger, beside metrics.csv.",
    "callbacks": "Such as EarlyStopping, with --trainer.callbacks.monitor val/loss.",
}
_GENERAL = {
    "config": "A YAML file of these settings, or the name of one that we ship, such as kto_zero2. "
    "Later arguments override it. Short: -c.",
    "print_config": "Print every setting as YAML, and exit.",
    "seed_everything": "(default: 0)",
}
_COLUMN, _WIDTH = 36, 120


def asked_for(arguments: list[str]) -> str | None:
    """The answer to `--help` or `--version`, if the arguments hold one."""
    first = arguments[0] if arguments else None
    if first == "--version":
        return f"lit-align {__version__}"
    if first in ("-h", "--help"):
        return _overview()
    return _of(first) if first in COMMANDS and {"-h", "--help"} & set(arguments) else None


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: lit-align COMMAND [--config FILE] [--KEY VALUE ...]\n\n"
        f"Align a language model with preferences.\n\n{commands}\n\n"
        "Try:  lit-align fit --model.policy HuggingFaceTB/SmolLM2-135M-Instruct --data.train demo\n"
        "`lit-align COMMAND --help` lists a command's settings, and `lit-align --version` gives the version."
    )


def _of(command: str) -> str:
    summary, flags = COMMANDS[command]
    usage = "[--config FILE] [--KEY VALUE ...]"
    sections = {command: {name: _with_default(flag.help, flag.default) for name, flag in flags.items()}}
    if command == "cache":
        usage, ending = "[--prune DAYS]", ""
    elif command in OF_MANY_RUNS:
        sections[command]["config"] = "The config that all runs share, as for fit. Short: -c."
        ending = "Any other setting goes to every run, as in --trainer.devices 8."
    else:
        data = {f"data.{each.name}": _with_default(each.metadata["help"], each.default) for each in declared()}
        main = {"Model": _settings("model"), "Data": data}
        sections = main | sections if command == "fit" else sections | main
        sections["Trainer"] = {f"trainer.{name}": text for name, text in _TRAINER.items()}
        sections |= {"Report": _settings("report"), "General": _GENERAL}
        ending = "Any argument of Lightning's Trainer is taken too. `--model.loss.help DPO` lists a loss's arguments."
    lines = [f"usage: lit-align {command} {usage}", "", summary]
    for title, keys in sections.items():
        lines += ["", f"{title.capitalize()}:"]
        for key, text in keys.items():
            lines += textwrap.wrap(f"  --{key} ".ljust(_COLUMN) + text, _WIDTH, subsequent_indent=" " * _COLUMN)
    return "\n".join([*lines, "", ending]).rstrip()


def _settings(section: str) -> dict[str, str]:
    from docstring_parser import parse

    if section == "model":
        cls = _class_in("module.py")
        arguments = list(_arguments(cls))
    else:
        cls = _class_in("callbacks/report.py")
        fields = [node for node in _class_in("_report/options.py").body if isinstance(node, ast.AnnAssign)]
        arguments = [(ast.unparse(field.target), field.value) for field in fields]
    described = {p.arg_name: p.description or "" for p in parse(ast.get_docstring(cls) or "").params}
    found = {}
    for argument, default in arguments:
        shown = default.value if isinstance(default, ast.Constant) else None
        found[f"{section}.{argument}"] = _with_default(" ".join(described.get(argument, "").split()), shown)
    if section == "model":
        found["model.loss"] += f" One of {', '.join(_loss_names())}. Its arguments follow, as in --model.loss.beta 0.1."
    return found


def _with_default(text: str, default: object) -> str:
    return text if default is None else f"{text} (default: {str(default).lower()})"


def _tree(file: str) -> list[ast.stmt]:
    return ast.parse((_PACKAGE / file).read_bytes()).body


def _class_in(file: str) -> ast.ClassDef:
    return next(node for node in _tree(file) if isinstance(node, ast.ClassDef))


def _arguments(cls: ast.ClassDef) -> Iterator[tuple[str, ast.expr | None]]:
    init = next(node for node in cls.body if isinstance(node, ast.FunctionDef) and node.name == "__init__").args
    yield from ((argument.arg, None) for argument in init.args[1:])
    yield from zip((argument.arg for argument in init.kwonlyargs), init.kw_defaults, strict=True)


def _loss_names() -> list[str]:
    imports = [node for node in _tree("losses/__init__.py") if isinstance(node, ast.ImportFrom)]
    return [name.name for node in imports if node.module != "lit_align.losses._base" for name in node.names]
