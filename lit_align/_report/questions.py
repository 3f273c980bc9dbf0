"""The prompts that both models answer in a report."""

from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from lit_align._core.batch import Prompt
from lit_align._core.stats import MIN_PROMPTS
from lit_align._data.formats.example import Example
from lit_align._data.tokens.split import Split
from lit_align._data.unrated import Unrated
from lit_align._generation.judge import Rows
from lit_align._report.held_out import HeldOut, shared_rows

ENOUGH = 20  # prompts to find a harm on, in all and among those that want a tool call
ROWS_FOR_A_PROMPT = 10  # are looked at, since rows share prompts and few may call a tool


class Questions(NamedTuple):
    """Some different prompts."""

    examples: list[Example]
    prompts: tuple[list[Prompt], list[Prompt]]  # in the tokens of the model before, and of the model after
    usual: np.ndarray  # which are unseen and drawn by chance, and so can show a gain. Any can show a harm
    slices: dict[str, np.ndarray]  # a mask for each
    rows: Rows
    call_tokens: float = 0  # the typical length of the tool calls that some prompts want


def pool_of(
    held_out: Mapping[str, Split], train: Split | None, unrated: Unrated, count: int, slice_by: str | None
) -> HeldOut:
    """Return a bounded sample of rows to take `count` prompts from. It knows which of them were trained on."""
    most = ROWS_FOR_A_PROMPT * max(count, ENOUGH)
    unseen, seen = {**held_out, "unrated": unrated.held_out}, {"train": train, "anchor": unrated.train}
    splits = {name: split.sample(most) for name, split in unseen.items() if split}
    splits |= {name: split.sample(most).as_trained_on() for name, split in seen.items() if split}
    return HeldOut(splits, slice_by)


def choose(before: HeldOut, after: HeldOut, count: int) -> Questions:
    """Return up to `count` prompts. Training prompts are taken only where unseen ones are too few to find a harm."""
    shared = shared_rows(before, after)
    shared = shared.take(np.lexsort((after.group[shared.after], after.trained_on[shared.after])))  # groups are hashes
    shared = shared.take(np.sort(np.unique(after.group[shared.after], return_index=True)[1]))
    unseen = int((~after.trained_on[shared.after]).sum())
    calling = [at for at, row in enumerate(shared.after) if wants_call(after.example(row))][: min(ENOUGH, count // 2)]
    others = [at for at in range(unseen if unseen >= ENOUGH else len(shared.after)) if at not in calling]
    chosen = np.sort([*calling, *others[: count - len(calling)]])
    old, new = shared.take(chosen)
    return Questions(
        examples=[after.example(row) for row in new],
        prompts=([before[row].prompt for row in old], [after[row].prompt for row in new]),
        usual=(chosen == np.arange(len(chosen))) & (chosen < unseen),  # a call from further on was sought out
        slices={name: mask[new] for name, mask in after.slices.items()},
        rows=partial(after.source_rows, new),
        call_tokens=median([len(after[shared.after[at]].reply.ids) for at in calling] or [0]),
    )


def can_show_gain(questions: Questions) -> bool:
    """Return whether enough prompts are new to the model."""
    return int(questions.usual.sum()) >= MIN_PROMPTS


def wants_call(example: Example) -> bool:
    """Return whether the desirable reply starts with a tool call. With no reply, any prompt with tools does."""
    if not example.completions:
        return bool(example.tools)
    return example.desirable and example.is_chat and "tool_calls" in example.completions[0][0]


def tool_names(example: Example) -> list[str]:
    """Return the names of the tools that a prompt offers, or that its logged reply calls."""
    calls = [call for reply in example.as_chat().completions for turn in reply for call in turn.get("tool_calls", ())]
    functions = [
        each["function"] if isinstance(each.get("function"), dict) else each for each in calls + (example.tools or [])
    ]
    return [str(function["name"]) for function in functions if "name" in function]
