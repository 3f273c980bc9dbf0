"""Scores, rankings and votes, and the settings that make pairs and labels of them."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from tests.data.helpers import bot, plain, row, splits, train, trl, user, with_tools


def scored_row(scores, prompt="Q"):
    return {"prompt": prompt, "completions": [f"r{at}" for at in range(len(scores))], "scores": scores}


def pairs(source, **options):
    return sorted((pair["chosen"], pair["rejected"]) for pair in plain(source, paired=True, **options))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 4), min_size=2, max_size=5), st.sampled_from([0, 2]), st.booleans())
def test_all_pairs_are_those_with_a_gap_however_the_replies_come(scores, gap, row_each):
    scores = [*scores, 9]
    rows = [{"prompt": "Q", "completion": f"r{at}", "score": score} for at, score in enumerate(scores)]
    source = rows if row_each else [scored_row(scores)]
    ordered = list(permutations(enumerate(scores), 2))
    expected = sorted((f"r{i}", f"r{j}") for (i, high), (j, low) in ordered if high > low and high - low >= gap)
    assert pairs(source, pairing="all", min_gap=gap) == expected
    dropped = train(source, paired=True, pairing="all", min_gap=gap).read_report["dropped"]
    assert sum(dropped.get("tie", {}).values()) == sum(a == b for (_, a), (_, b) in ordered) // 2
    assert pairs(source) == [(f"r{len(scores) - 1}", f"r{scores.index(min(scores))}")]


def test_a_gap_is_not_lost_to_rounding():
    assert pairs([scored_row([0.3, 0.1])], min_gap=0.2) == [("r0", "r1")]


def test_scores_as_thumbs():
    source = [scored_row([4, 1, None, 3])]
    assert plain(source, label_threshold=3) == [row("Q", "r0"), row("Q", "r1", False), row("Q", "r3")]
    split = train(source, chat_format="plain")
    assert trl(split) == [row("Q", "r0"), row("Q", "r1", False)]
    assert "data.label_threshold" in split.warnings[0]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (scored_row([1, 2]) | {"scores": [1]}, {}, "2 replies, and 1 values in 'scores'"),
        (scored_row([1, "high"]), {}, "the score 'high' is not a number"),
        (scored_row(list(range(129))), {"pairing": "all"}, "at most 128. Use best_worst"),
        ({"prompt": "Q", "completion": "A", "score": 1}, {}, "only where they share a prompt"),
        ({"prompt": "Q", "response_a": "x", "response_b": "y", "winner": 1}, {}, "would be a guess.*a_wins: winner"),
    ],
)
def test_what_cannot_be_paired_is_refused(source, options, message):
    with pytest.raises(UserError, match=message):
        train([source], paired=True, **options)


def test_an_index_that_is_mapped_as_a_label_does_not_reverse_the_pairs():
    source = [{"prompt": "Q", "response_0": "good", "response_1": "bad", "better_response_id": 0}]
    columns = {"output_a": "response_0", "output_b": "response_1", "label": "better_response_id"}
    assert pairs(source, columns=columns) == [("good", "bad")]


def test_ms_swifts_pairs_and_tool_roles():
    call = {"role": "tool_call", "content": '{"name": "tide", "arguments": {"port": "quay"}}'}
    turns = [user("Q"), call, {"role": "tool_response", "content": "noon"}, bot("good")]
    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"port": "quay"}}}]
    prompt = [user("Q"), bot("", tool_calls=calls), {"role": "tool", "content": "noon"}]
    split = train([{"messages": turns, "rejected_response": "bad"}], paired=True, tok=with_tools())
    assert trl(split) == [{"prompt": prompt, "chosen": [bot("good")], "rejected": [bot("bad")]}]


def test_a_majority_keeps_one_row_and_drops_ties():
    votes = {"liked": [True, False, True], "disliked": [False, False], "split": [True, False]}
    source = [row("Q", reply, label) for reply, labels in votes.items() for label in labels]
    assert len(plain(source)) == 7
    split = train(source, chat_format="plain", duplicates="majority")
    assert trl(split) == [row("Q", "liked"), row("Q", "disliked", False)]
    dropped = {reason: sum(counts.values()) for reason, counts in split.read_report["dropped"].items()}
    assert dropped == {"outvoted": 1, "duplicate": 2, "tie": 2}
    both_ways = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("xy", "yx", "yx")]
    assert pairs(both_ways, duplicates="majority") == [("y", "x")]


def test_a_prompts_pairs_are_held_out_together():
    source = [scored_row([3, 2, 1], f"Q{at}") for at in range(20)]
    found = splits(source, paired=True, pairing="all", val_fraction=0.2)
    assert len(found["val"]) == 12 and not set(found["val"].group) & set(found["train"].group)
