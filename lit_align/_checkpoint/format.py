"""Today's format of a checkpoint. Every value is plain, so that `weights_only` can load it."""

from typing import Any, TypedDict

from torch import Tensor

FORMAT_VERSION = 3
KEY = "lit_align"  # of the module's state in Lightning's checkpoint

# By the fingerprint of a split that was validated whole: each side's `logp`, and its `ref_logp` if there is one.
Validation = dict[str, dict[str, dict[str, Tensor]]]


class BaselineState(TypedDict):
    """KTO's KL estimate, or BCO's running mean."""

    totals: list[float]  # a sum and a count
    kl_watch: dict[str, Any]


class StoredScores(TypedDict):
    """The log-probs that a reference has given."""

    keys: Tensor  # for each reply, a hash of it and its prompt
    lengths: Tensor  # and how many of the values are its own
    values: Tensor


class ModuleState(TypedDict):
    """What an AlignmentModule stores beside its weights."""

    format_version: int
    fingerprints: dict[str, str]  # of the starting policy and the reference
    model: dict[str, Any]  # the LoRA and quantization settings
    model_kwargs: dict[str, Any] | None  # None where an earlier release did not store them
    commits: dict[str, str]  # of the Hub models, by "name@revision"
    reference_name: str | None
    reference_changed: bool  # the user's code wrote to the reference, so the checkpoint holds its weights
    layout: dict[str, Any]  # the kind of strategy, and its number of devices
    towers_frozen: bool
    optimization: dict[str, Any]
    rates: list[float]  # the peak learning rate of each parameter group
    loss: str  # its class
    anchor: float  # its weight
    baseline: BaselineState
    scores: dict[str, StoredScores]  # by a hash of all that decides them, beside the tokens
    validation: Validation  # of these very weights, for the report
    extent: dict[str, Any]  # the `steps` so far, the `rows` of each split, and the `hold_out`
    export: dict[str, Any]  # the precision and the chat template that the weights were trained with


class DataOrigin(TypedDict):
    """What the training rows were made from. It tells a user's change to the data from a correction of ours."""

    reader: int  # the version of our rules for reading, tokenizing and holding out; 0 in format 1
    settings: dict[str, Any]  # those that decide the rows and their order, by dotted name
    inputs: list[str] | None  # a hash for each training set. Format 1 had none
    read_at: float | None  # in place of the hashes: a time at which the run had read its files


class HoldOutRecord(TypedDict):
    """How a run divided `data.train`. Its checkpoints and exports carry this."""

    settings: dict[str, Any]  # the data settings that decide it
    paired: bool  # the kind of row that the loss took
    supervised: bool
    prompts: dict[str, int]  # how many different ones each split has
    digest: str | None  # of all of them together. None where an earlier release's report gave only their number


NO_HOLD_OUT = HoldOutRecord(settings={}, paired=False, supervised=False, prompts={}, digest=None)
