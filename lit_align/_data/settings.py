"""The `data.` settings. Each is declared here alone, with its type, default, help, check and stores.

The DataModule's signature and docstring, `--help`, the token cache's key and a checkpoint's record follow from this.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, TypeVar, get_args, get_origin

from lit_align._core.errors import UserError

# The stores that can rest on a setting's value. Sources, scores, images and the transform are known by their content.
Store = Literal["tokens", "checkpoint"]
Class = TypeVar("Class", bound=type)

_MOST_TOKENS = 1_048_576  # in a row, for a model that states no limit of its own


def setting(
    default: Any, help: str, *, at_least: int | None = None, stores: tuple[Store, ...] = ("tokens", "checkpoint")
) -> Any:
    """Declare a setting. After a change to it, each of `stores` is rebuilt or refused."""
    return field(default=default, metadata={"help": help, "at_least": at_least, "stores": stores})


@dataclass(frozen=True)
class DataSettings:
    """The settings that decide which rows there are, their tokens and their batches."""

    train: Any = setting(
        None,
        'A file, glob, folder, Hub name, `datasets.Dataset`, list of dicts, or "demo". Or a mapping of names to '
        "several of those.",
        stores=(),
    )
    mix: dict[str, float] | None = setting(
        None,
        "The share of the rows that each named training set gets. As in {chat: 0.7, code: 0.3}.",
        stores=("checkpoint",),
    )
    val: Any = setting(
        None,
        "Validation data, or a mapping of names to several sets. By default, `val_fraction` of `train`.",
        stores=(),
    )
    test: Any = setting(None, "Data for `test`, `predict` and `compare`.", stores=())
    val_fraction: float | None = setting(
        None,
        "The share of the rows that is held out when `val` is not given; 0 turns it off. By default as many prompts "
        "as a verdict needs, and at most a quarter.",
        stores=("checkpoint",),
    )
    hold_out_by: str | None = setting(
        None, "A column, such as a user, whose equal values are all held out or all trained on."
    )
    hold_out_latest: str | None = setting(None, "A column of times. The latest rows are held out.")
    slice_by: str | None = setting(
        None, "A column, such as a topic. The report gives each of its values a verdict.", stores=("tokens",)
    )
    extra_columns: list[str] | None = setting(
        None, "Numeric columns, such as a weight, which a loss gets as `Scores.extra`.", stores=("tokens",)
    )

    batch_size: int | None = setting(
        None,
        "Examples (or pairs) per device and micro-step, by default 8. With `global_batch_size` it is the most, and "
        "with `max_tokens` too it is not used.",
        at_least=1,
        stores=(),
    )
    global_batch_size: int | None = setting(
        None,
        "Examples (or pairs) in an optimizer step, on any number of devices. The Trainer's accumulation is then "
        "worked out, and its batch counts mean optimizer steps.",
        at_least=1,
        stores=(),
    )
    max_tokens: int | None = setting(
        None,
        "The most tokens in one forward pass. A longer row goes alone. By default 8,192, unless a batch size or an "
        "accumulation is set.",
        at_least=1,
        stores=(),
    )
    balance: Literal["auto", "oversample", "undersample", "none"] = setting(
        "auto",
        "How unpaired batches are made half desirable: repeat the smaller class, rotate through the larger one, or "
        'not at all. "auto" repeats the smaller class at most 4 times, unless the loss\'s weights correct for it.',
        stores=("checkpoint",),
    )
    group_by_prompt: bool | None = setting(
        None,
        "Keep a prompt's rows together, so that it is computed once. By default on for pairs, unless one prompt has "
        "very many.",
        stores=("checkpoint",),
    )
    group_by_conversation: bool = setting(
        False, "Likewise for the rated turns of a conversation.", stores=("checkpoint",)
    )
    num_workers: int = setting(0, "DataLoader workers.", at_least=0, stores=())

    max_length: int | None = setting(
        None,
        "Cut rows to so many tokens. By default rows stay whole, and one that exceeds the model's limit is dropped "
        "and counted.",
        at_least=2,
    )
    encoding: str | None = setting(None, "The code page of text files that are not Unicode, such as cp1252.")
    unrated: Literal["skip", "desirable"] = setting(
        "skip", "What SFT does with an unrated row in a source that has ratings."
    )
    columns: dict[str, str | None] | None = setting(
        None,
        "Our column names mapped to yours, as in {prompt: question, completion: answer, label: vote}. A dotted path "
        "reaches into nested values.",
    )
    transform: str | Callable[[Any], Any] | None = setting(
        None,
        "A function that rewrites each raw row, or its import path. It gives a row, a list of rows or None.",
        stores=(),
    )
    feedback: Any = setting(
        None, "A table of scores that lie apart from the log. They are joined to its rows or turns by id.", stores=()
    )
    feedback_key: str | None = setting(
        None, "The column of `feedback` that holds the id of what is rated, where that is not plain.", stores=()
    )
    feedback_name: str | None = setting(
        None, "The scores to use, as NAME or NAME/SOURCE, where `feedback` holds several kinds.", stores=()
    )
    pairing: Literal["best_worst", "all"] = setting(
        "best_worst", "How scored replies make pairs: the best with the worst, or all with each other."
    )
    min_gap: float = setting(0.0, "The least score difference that makes a pair.", at_least=0)
    duplicates: Literal["keep", "majority"] = setting(
        "keep", 'What becomes of repeated votes on a reply. "majority" keeps one row, and drops ties.'
    )
    label_threshold: float | None = setting(None, "Scores at or above this are desirable.")
    skip_bad_rows: bool = setting(False, "Skip and list malformed rows, rather than stop.")
    rating_covers: Literal["turn", "exchange"] = setting(
        "turn", "What a turn's rating is for: that turn, or the whole exchange with its tool calls."
    )
    signals: list[Literal["retry", "edit"]] | None = setting(
        None, "What counts as a label beside the ratings in a chat log: retry, edit, or both. By default neither."
    )
    chat_format: Literal["auto", "chat", "plain"] = setting(
        "auto", "Whether plain prompts go through the chat template."
    )
    image_root: str | None = setting(
        None, "The folder inside which a row's image must lie. By default the data file's.", stores=()
    )

    # What follows is no setting. A run chooses it, and keeps it when it resumes.
    day: str | None = None  # the date for a chat template that writes one. By default whenever its tokens were cached
    # What stays on one side of the hold-out: a set's conversations; near copies and a user's rows too; or those
    # across all sets, and parted at a greeting. Only a stored run has any but the last.
    hold_out_rule: Literal["conversations", "copies", "whole"] = "whole"

    def __post_init__(self) -> None:
        for each in declared():
            _check(each, getattr(self, each.name))
        for name in ("hold_out_by", "hold_out_latest"):
            if getattr(self, name) and self.val is not None:
                raise UserError(f"data.{name} has no effect beside data.val. Set one of the two to null.")
        if not set(self.signals or ()) <= {"retry", "edit"}:
            raise UserError(f"data.signals must be a list of retry and edit, as in [retry], not {self.signals!r}.")
        if self.feedback is None and (self.feedback_key or self.feedback_name):
            raise UserError("data.feedback_key and data.feedback_name need data.feedback, the table of scores.")
        if isinstance(self.extra_columns, str):
            raise UserError(f"data.extra_columns must be a list of names, as in [{self.extra_columns}].")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UserError(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        try:
            "text".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise UserError(f"data.encoding must name a text encoding, like cp1252, not {self.encoding!r}.") from None

    def values(self, store: Store | None = None) -> dict[str, Any]:
        """Return the settings by name: all, or those on which a store rests."""
        return {each.name: getattr(self, each.name) for each in declared(store)}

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


def declared(store: Store | None = None) -> list[Field[Any]]:
    """Return the declarations of all settings, or of those on which a store rests."""
    settings = [each for each in fields(DataSettings) if each.metadata]
    return [each for each in settings if store is None or store in each.metadata["stores"]]


def takes_data_settings(cls: Class) -> Class:
    """Show the settings in a class's docstring and in place of its `**settings`, where parsers and `help` look."""
    constructor = cls.__dict__["__init__"]
    this, *own, _ = inspect.signature(constructor).parameters.values()
    parameters = {parameter.name: parameter for parameter in own}
    for each in declared():
        keyword = inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
        parameters.setdefault(each.name, keyword.replace(annotation=each.type))
    constructor.__signature__ = inspect.Signature([this, *parameters.values()])
    entries = [f"    {each.name}: {each.metadata['help']}" for each in declared()]
    cls.__doc__ = "\n".join([inspect.getdoc(cls) or "", *entries])
    return cls


def _check(declaration: Field[Any], value: Any) -> None:
    """Refuse a value that is not among its type's choices, or is below its least."""
    name, kind, least = declaration.name, declaration.type, declaration.metadata["at_least"]
    if get_origin(kind) is Literal and value not in get_args(kind):
        *others, last = get_args(kind)
        raise UserError(f"data.{name} must be {', '.join(others)} or {last}, not {value!r}.")
    if least is None or value is None:
        return
    if kind in (int, int | None) and not (isinstance(value, Integral) and value >= least):
        raise UserError(f"data.{name} must be at least {least}, and a whole number, not {value!r}.")
    if not value >= least:
        raise UserError(f"data.{name} must be at least {least}, not {value!r}.")
