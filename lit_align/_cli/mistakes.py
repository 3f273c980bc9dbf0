"""A wrong key or value, told in three lines at most, with the nearest right one."""

import argparse
import ast
import inspect
import pkgutil
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lit_align._cli import trl_names
from lit_align._cli.flags import COMMANDS
from lit_align._core.errors import UserError, did_you_mean, folded

# The packages that a setting can need, and that we do not install.
_OPTIONAL = re.compile(
    r"(?<![\w/-])(bitsandbytes|comet[_-]ml|deepspeed|gcsfs|mlflow|rich|s3fs|sentencepiece|tensorboard|tiktoken|torchao"
    r"|wandb)(?![\w/-])"
)
_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a mapping, as in '{name: value}'",
    "list": "a list, as in '[a, b]'",
}
_MAIN_KEYS = {"model": "model.policy", "data": "data.train"}


def missing_package(message: str) -> str | None:
    """The remedy for an import that failed with this message. A name that we do not know gets no install command."""
    if found := _OPTIONAL.search(message):
        package = found[1].replace("_", "-")
        return f"These settings need {package}, which is not installed: pip install {package}"
    return None


def in_lightnings_words(error: BaseException) -> str | None:
    """The remedy for a wrong setting that Lightning finds in mid-run, and raises as an ordinary error."""
    text = str(error)
    if found := re.search(r"`val_check_interval` \((\d+)\) must be less .*? batches \((\d+)\)", text):
        return (
            f"trainer.val_check_interval is {found[1]}, and an epoch has only {found[2]} batches. "
            f"To count optimizer steps across epochs, give --val_every {found[1]}."
        )
    if found := re.match(r"Early stopping conditioned on metric `(.*?)` .*? following: (.*)", text):
        logged = re.findall("`(.*?)`", found[2])
        return f"EarlyStopping monitors {found[1]}, which this run has not logged.{did_you_mean(found[1], logged)}"
    return None


def require_command(arguments: list[str]) -> None:
    first, listed = arguments[0] if arguments else "-", f"{', '.join(COMMANDS)}. Each has --help."
    if first.startswith("-"):
        raise UserError(f"Name a command first: {listed}")
    if first not in COMMANDS:
        raise UserError(f"There is no command {first}.{did_you_mean(first, COMMANDS)}\nThe commands are {listed}")


def explain(error: argparse.ArgumentError, command: str, keys: Mapping[str, Any]) -> UserError:
    """What went wrong, from the parser's account of every type that it tried. `keys` holds the command's defaults."""
    text = str(error)
    if found := re.match(r"unrecognized arguments: (\S+)", text):
        if not found[1].startswith("-"):
            return UserError(
                f"{found[1]} belongs to no key. Write --KEY VALUE or --config FILE, and quote a value that has spaces."
            )
        flags = re.findall(r"(?<!\S)--([^\s=]+)", text) or [found[1].lstrip("-")]
        return UserError(_unknown_keys(flags, command, keys))
    if found := re.match(r"ambiguous option: --([^\s=]+)", text) or re.search(r"does not accept option '(.*?)'", text):
        return UserError(_unknown_key(found[1], command, keys))
    if found := re.match(r"argument (?:-\w/)?(--\S+): expected one argument", text):
        example = f", as in {found[1]} true" if isinstance(keys.get(found[1][2:]), bool) else ""
        return UserError(f"{found[1]} needs a value{example}.")
    if found := re.match(r"the following arguments are required: (.*)", text):
        names = [name.lstrip("-") for name in found[1].split(", ")]
        return UserError(
            f"{command} needs {' and '.join(f'--{name}' for name in names)}. See: lit-align {command} --help"
        )
    if found := re.match(r'Parser key "(.*?)":', text):
        return UserError(_wrong_value(found[1], text[found.end() :]))
    return UserError(_one_line(text))


def _unknown_keys(unknown: list[str], command: str, keys: Collection[str]) -> str:
    """Name every unknown flag at once, as a command that was pasted from TRL has many."""
    if len(unknown) == 1:
        return _unknown_key(unknown[0], command, keys)
    lines = [f"{command} does not have these {len(unknown)} settings. See docs/from-trl.md."]
    for key in unknown:
        hint = _unknown_key(key, command, keys).removeprefix(f"{command} has no setting {key}.")
        lines.append(f"  --{key}: {' '.join(re.sub(r'See(:| docs).*', '', hint).split()) or 'no counterpart'}")
    return "\n".join(lines)


def _unknown_key(key: str, command: str, keys: Collection[str]) -> str:
    start, name = f"{command} has no setting {key}.", key.rpartition(".")[2].replace("-", "_")
    section = key.rpartition(".")[0]
    same_name = [other for other in keys if folded(other.rpartition(".")[2]) == folded(name)]
    if name in trl_names.ARGUMENTS and not same_name:
        return f"{start}\nIts counterpart here: {trl_names.ARGUMENTS[name]}. See docs/from-trl.md."
    if same_name:
        return f"{start} Did you mean {' or '.join(same_name)}?"
    # By the last part, or the section that all share would make any two keys look alike.
    by_name = {other.rpartition(".")[2]: other for other in sorted(keys, key=lambda other: other.startswith(section))}
    guess = did_you_mean(name, by_name).removeprefix(" Did you mean ").removesuffix("?")
    return f"{start}{f' Did you mean {by_name[guess]}?' if guess else ''}\nSee: lit-align {command} --help"


def _wrong_value(key: str, text: str) -> str:
    if key in _MAIN_KEYS:
        return f"--{key} takes a mapping or a YAML file of settings. Did you mean --{_MAIN_KEYS[key]}?"
    if key == "config":
        return f"Cannot read the config: {_one_line(text)}"
    if found := re.search(r"No module named '.*?'|module '.*?' has no attribute '.*?'", text):
        return missing_package(found[0]) or f"{key} cannot be imported: {found[0]}. Check its spelling, and PYTHONPATH."
    if found := re.search(r"Problem with given class_path '(.*?)':\n", text):
        return _wrong_argument(key, found[1], text[found.end() :])
    found = re.search(r"dot import path string: (.*)", text) or re.search(r"(?:Given|Got) value: (.*)", text)
    if not found:
        return f"{key}: {_one_line(text)}"
    given, names = found[1][:80], list(dict.fromkeys(_choices(text)))
    if key == "model.loss" and given in trl_names.LOSSES:
        return f"{key} cannot be {given}. That loss is {trl_names.LOSSES[given]} here."
    listed = re.search(r"Subtypes: (.*)", text) or re.search(r"Expected a (.*)\. Got", text)
    kinds = [words for name, words in _TYPES.items() if listed and re.search(rf"'{name}'|[ \[]{name}\[", listed[1])]
    kinds = (names if len(", ".join(names)) < 200 else ["a class's name"]) + kinds
    kinds += ["a class's import path"] * ("dot import path" in text)
    return f"{key} cannot be {given}.{did_you_mean(given, names)}" + (f"\nIt takes {_either(kinds)}." if kinds else "")


def _wrong_argument(key: str, class_path: str, text: str) -> str:
    """A mistake in the arguments of a class that a setting names, such as a loss or a callback."""
    owner = class_path.rpartition(".")[2]
    if found := re.match(r"\s*Option '(.*?)' is not accepted", text):
        name, takes = found[1], list(inspect.signature(pkgutil.resolve_name(class_path)).parameters)
        if name == "class_path":
            return (
                f"In {key}, a class's arguments go under init_args: {{class_path: NAME, init_args: {{name: value}}}}."
            )
        known = trl_names.ARGUMENTS.get(name) if key == "model.loss" else None
        hint = f" Its counterpart here: {known}." if known not in (None, f"{key}.{name}") else did_you_mean(name, takes)
        return f"{owner} has no argument {name}, in {key}.{hint}\nIt takes {_either(takes)}."
    if found := re.match(r'\s*Parser key "(.*?)":', text):
        return _wrong_value(f"{key}.{found[1]}", re.split(r"\n {4}- ", text[found.end() :])[0])
    if found := re.match(r"\s*the following arguments are required: (.*)", text):
        return f"{owner} needs {found[1]}: give --{key}.{found[1].split(', ')[0]}, or put it under init_args."
    return f"{key}: {owner}: {_one_line(text.strip().splitlines()[0])}"


def _choices(text: str) -> Iterator[str]:
    """The names that the types in the parser's message allow."""
    for values in re.findall(r"Literal(\[.*?\])", text):
        yield from map(str, ast.literal_eval(values))
    for path in re.findall(r"<class '((?:lit_align|lightning)\.[\w.]+)'>", text):
        base = pkgutil.resolve_name(path)
        package = pkgutil.resolve_name(path.rsplit(".", 2)[0])
        for name in getattr(package, "__all__", ()):
            found = getattr(package, name)
            if inspect.isclass(found) and issubclass(found, base) and found.__module__ != base.__module__:
                yield name


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _one_line(text: str) -> str:
    return " ".join(text.replace('in "<unicode string>",', "at").split())[:400]
