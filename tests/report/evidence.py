"""Evidence made by hand, through the real summaries."""

import numpy as np

from lit_align._generation.sampling import Reply
from lit_align._report import ranking, replies, stats
from lit_align._report.evidence import nothing

ROWS = 40
LABELS = np.arange(ROWS) % 2 == 0
SIGN = np.where(LABELS, 1.0, -1.0)
NOISE = np.tile([1.0, 1, -1, -1], ROWS // 4)

FINE = Reply("a fine reply", [1, 2, 3, 4, 5], True)
LOOP = Reply("no no no no no no", [7] * 6, True)
ENDLESS = Reply("on and on it goes", [1, 2, 3, 4, 5], False)
EMPTY = Reply(" \n", [9, 8], True)
VARIED = [Reply(f"reply {number}", [1, 2, number], True) for number in range(8)]


def make(reward=SIGN, *, length=10, before=FINE, after=FINE, desirable_tokens=10, judge=None, labels=LABELS, sft=False):
    length = np.broadcast_to(length, ROWS)
    old, new = ([side] * 8 if isinstance(side, Reply) else side for side in (before, after))
    wins = judge and stats.win_rate(np.array(judge), np.zeros(8))
    return nothing() | {
        "supervised": sft,
        "held_out": {"rows": ROWS, "total_rows": ROWS, "trained_on": 0, "prompts": ROWS, "finite": True},
        "ranking": ranking.summarize(ranking.Rewarded(reward, length, labels, np.arange(ROWS))),
        "replies": replies.summarize(old, new, 64) | {"desirable_tokens": desirable_tokens},
        "judge": judge and {"model": "j", "label": None, "prompts": 8, "win_rate": wins, "plain_win_rate": wins},
    }
