from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_align._core.batch import Completion, Prompt, Row
from lit_align._core.errors import UserError
from lit_align._data.batches.passes import even_out
from lit_align._data.batches.sampler import Shuffle, StepLayout, StepSampler


class Labels:
    """A split sorted by label."""

    fingerprint, shares = "", None

    def __init__(self, good, bad, prompts=None):
        rng = np.random.default_rng(0)
        self.desirable = np.arange(good + bad) < good
        self.tokens = rng.integers(5, 500, good + bad)
        self.partner_tokens = rng.integers(1, 400, good + bad)
        self.group = np.arange(good + bad) % (prompts or good + bad)

    def __len__(self):
        return len(self.desirable)

    def __getitem__(self, index):
        reply = np.full(self.tokens[index] - 4, index)
        return Row(Prompt(np.full(4, self.group[index])), Completion(reply, reply >= 0))

    def fed(self, rows, shared=False):
        """The tokens of the rows' pass, and of their partners'."""
        distinct = list(set(rows))
        once = (self.tokens[distinct] - 4).sum() + 4 * len(set(self.group[distinct]))
        return once if shared else self.tokens[rows].sum(), self.partner_tokens[rows].sum()


def steps(split, layout, shuffle, epoch=0):
    sampler = StepSampler(split, layout, shuffle)
    sampler.set_epoch(epoch)
    result = list(sampler)
    assert len(result) == len(sampler) and len(result) % layout.accumulation == 0
    return result


def windows(split, layout, shuffle, epoch=0):
    all_steps, size = steps(split, layout, shuffle, epoch), layout.accumulation
    result = [
        sorted(row for step in all_steps[i : i + size] for hand in step.rows_by_rank for row in hand)
        for i in range(0, len(all_steps), size)
    ]
    assert [step.step_rows for step in all_steps] == [len(window) for window in result for _ in range(size)]
    return result


def seen(*args, **kwargs):
    return Counter(sum(windows(*args, **kwargs), []))


splits = st.builds(Labels, st.integers(1, 60), st.integers(1, 60), st.integers(1, 30))
layouts = st.builds(
    StepLayout, st.integers(1, 9), st.integers(1, 5), st.just(0), st.integers(1, 4), st.none(), st.none()
)
balanced = st.builds(Shuffle, st.integers(0, 99), st.sampled_from(["oversample", "undersample"]), st.booleans())
shuffles = balanced | st.builds(Shuffle, st.integers(0, 99), st.just("none"), st.booleans())


@given(splits, layouts, balanced, st.integers(0, 3))
def test_the_balance_guarantee(split, layout, shuffle, epoch):
    def excess(rows):
        return abs(2 * int(split.desirable[list(rows)].sum()) - len(rows))

    for step in steps(split, layout, shuffle, epoch):
        assert all(
            len(hand) <= layout.batch_size and excess(hand) <= layout.batch_size % 2 for hand in step.rows_by_rank
        )
    assert all(excess(window) <= layout.batch_size % 2 for window in windows(split, layout, shuffle, epoch))


@given(splits, layouts, shuffles)
def test_a_step_holds_the_same_rows_on_every_layout_and_all_ranks_agree(split, layout, shuffle):
    assert windows(split, layout, shuffle) == windows(split, StepLayout(layout.step_rows), shuffle)
    assert steps(split, layout, shuffle) == steps(split, layout._replace(rank=layout.world_size - 1), shuffle)


@given(splits, layouts, st.booleans())
def test_how_often_rows_are_seen(split, layout, grouped):
    smaller, larger = sorted((np.flatnonzero(~split.desirable), np.flatnonzero(split.desirable)), key=len)
    once = Counter(range(len(split)))
    assert seen(split, layout, None) == seen(split, layout, Shuffle(0, "none", grouped)) == once

    counts = seen(split, layout, Shuffle(0, "oversample", grouped))
    assert {counts[row] for row in larger} == {1}
    assert {counts[row] for row in smaller} <= {len(larger) // len(smaller), -(-len(larger) // len(smaller))}

    epochs = range(-(-len(larger) // len(smaller)))
    counts = [seen(split, layout, Shuffle(0, "undersample", grouped), epoch) for epoch in epochs]
    assert all(set(count.values()) == {1} and set(smaller) <= count.keys() for count in counts)
    assert set().union(*counts) == once.keys()


def test_the_order_differs_by_epoch_and_seed_and_the_seed_reproduces_it():
    split, layout = Labels(30, 10), StepLayout(4)
    first, again, next_epoch, other_seed = (
        windows(split, layout, Shuffle(seed, "oversample"), epoch) for seed, epoch in ((1, 0), (1, 0), (1, 1), (2, 0))
    )
    assert first == again and first not in (next_epoch, other_seed)


def test_grouping_puts_a_prompts_rows_in_one_micro_batch():
    split = Labels(40, 40, prompts=20)  # two rows of each label a prompt
    for balance in ("none", "oversample"):
        for step in steps(split, StepLayout(4, 2), Shuffle(0, balance, group_by_prompt=True)):
            assert [len(set(split.group[list(hand)])) for hand in step.rows_by_rank] == [1, 1]


def test_dealing_evens_out_the_work():
    split, shuffle = Labels(400, 400), Shuffle(0, "oversample")
    sliced = split.tokens[shuffle.order(split, 0)].reshape(-1, 4, 4).sum(2).max(1).sum()
    dealt = sum(
        max(split.tokens[list(hand)].sum() for hand in step.rows_by_rank)
        for step in steps(split, StepLayout(4, 4), shuffle)
    )
    ideal = split.tokens.sum() / 4
    assert dealt - ideal < (sliced - ideal) / 3


def plainly_even(rows, sizes, split, keep_labels):
    """The rule of `even_out`, with no heaps."""
    shares = np.split(rows, np.cumsum(sizes)[:-1])
    room = [Counter((split.desirable[share] & keep_labels).tolist()) for share in shares]
    result = [[] for _ in shares]
    for row in sorted(rows.tolist(), key=lambda row: -split.tokens[row]):
        label = bool(keep_labels and split.desirable[row])
        free = [rank for rank in range(len(shares)) if room[rank][label]]
        rank = min(free, key=lambda rank: split.tokens[result[rank]].sum())
        room[rank][label] -= 1
        result[rank].append(row)
    return result


@given(splits, st.lists(st.integers(0, 6), min_size=1, max_size=9), st.booleans())
def test_sharing_out_among_ranks_gives_the_longest_row_to_the_rank_with_least_work(split, sizes, keep_labels):
    split.tokens = split.tokens // 100 + 1  # many ties
    rows = np.random.default_rng(0).integers(len(split), size=sum(sizes))
    assert even_out(rows, sizes, split, keep_labels=keep_labels) == plainly_even(rows, sizes, split, keep_labels)


def worked_out(split, shuffle, rows, ranks=1, budget=None, batch_size=3):
    sampler = StepSampler(split, StepLayout(batch_size, ranks, global_batch_size=rows, max_tokens=budget), shuffle)
    sampler.work_out_accumulation(epochs=2)
    return sampler.layout


def passes(*args):
    return [list(rows) for step in steps(*args) for rows in step.rows_by_rank]


def excess(split, rows):
    return abs(2 * int(split.desirable[rows].sum()) - len(rows))


@given(splits, shuffles, st.integers(1, 20), st.integers(1, 5), st.none() | st.integers(100, 3000), st.integers(0, 1))
def test_a_global_batch_holds_the_same_rows_and_no_pass_is_too_large(split, shuffle, half, ranks, budget, epoch):
    layout = worked_out(split, shuffle, 2 * half, ranks, budget)
    got = windows(split, layout, shuffle, epoch)
    assert got == windows(split, StepLayout(2 * half), shuffle, epoch)
    assert shuffle.balance == "none" or not any(excess(split, rows) for rows in got)
    assert [sorted(step.step_index) for step in steps(split, layout, shuffle, epoch)[:: layout.accumulation]] == got
    for rows in passes(split, layout, shuffle, epoch):
        assert len(rows) == 1 or max(split.fed(rows, shuffle.group_by_prompt)) <= budget if budget else len(rows) <= 3


@given(splits, st.integers(1, 5), st.integers(100, 3000))
def test_an_evaluation_fills_its_passes_in_order(split, ranks, budget):
    filled = list(filter(None, every := passes(split, StepLayout(1, ranks, max_tokens=budget), None)))
    assert sum(filled, []) == list(range(len(split))) and len(every) - len(filled) < ranks
    assert all(len(rows) == 1 or max(split.fed(rows)) <= budget for rows in filled)
    assert all(max(split.fed([*rows, later[0]])) > budget for rows, later in pairwise(filled))


def test_passes_are_full():
    split, shuffle = Labels(900, 500), Shuffle(0, "oversample")
    got = passes(split, worked_out(split, shuffle, 64, 2, 2048), shuffle)
    assert np.mean([split.tokens[rows].sum() for rows in got]) > 0.7 * 2048


def mixed(split, *shares):
    split.part, split.shares = np.arange(len(split)) % len(shares), list(shares)
    split.part_names = list("abcd")[: len(shares)]
    return split


mixtures = st.builds(Labels, st.integers(4, 60), st.integers(4, 60), st.integers(1, 30))


@given(mixtures, st.sampled_from([(0.7, 0.3), (0.5, 0.5), (0.02, 0.98), (0.5, 0.3, 0.15, 0.05)]), layouts, shuffles)
def test_a_mixture_holds_in_every_step_on_every_layout(split, shares, layout, shuffle):
    got = windows(mixed(split, *shares), layout, shuffle, 1)
    assert got == windows(split, worked_out(split, shuffle, layout.step_rows, 3, 900), shuffle, 1)
    for rows in got:
        off = np.abs(np.bincount(split.part[rows], minlength=len(shares)) - np.multiply(shares, len(rows)))
        assert off.max() < (1 if len(shares) == 2 else 2)
        assert shuffle.balance == "none" or excess(split, rows) == len(rows) % 2


@pytest.mark.parametrize("balance", ["none", "oversample"])
def test_each_set_of_a_mixture_is_balanced_and_gone_through_evenly(balance):
    split, shuffle = mixed(Labels(60, 20), 0.5, 0.5), Shuffle(3, balance)
    order = np.concatenate([shuffle.order(split, epoch) for epoch in range(5)])
    counts = np.bincount(order, minlength=len(split))
    for part, label in product((0, 1), (True, False)):
        assert np.ptp(counts[(split.part == part) & (split.desirable == label)]) <= 1
        assert balance == "none" or excess(split, order[split.part[order] == part]) == 0


def test_a_set_of_one_label_is_balanced_by_the_others_or_refused():
    split, shuffle = mixed(Labels(60, 40), 0.7, 0.3), Shuffle(0, "oversample")
    split.part = (np.arange(100) >= 80).astype(int)
    for rows in windows(split, StepLayout(10), shuffle):
        assert (excess(split, rows), split.part[rows].sum()) == (0, 3)
    split.shares = [0.3, 0.7]
    with pytest.raises(UserError, match="70% of the rows to b, where all are undesirable"):
        shuffle.order(split, 0)
