"""Evidence made by hand, through the real summaries."""

import numpy as np

from lit_align._core import stats
from lit_align._generation.sampling import Reply
from lit_align._report import ranking, replies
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


def make(
    reward=SIGN, *, length=10, before=FINE, after=FINE, liked=VARIED, judge=None, labels=LABELS, sft=False, change=0.06
):
    """`change` is the forecast, which is good to 3 points."""
    length, prompts = np.broadcast_to(length, ROWS), np.arange(8)
    old, new, good = (replies.values_of([s] * 8 if isinstance(s, Reply) else s) for s in (before, after, liked))
    measures = {name: replies.measure(old[name], new[name], prompts, good[name]) for name in old}
    measures |= {"strange": replies.measure([0] * 8, [0] * 8, prompts), "tool_calls": None, "end_logp_change": None}
    measures |= {"prompts": 8, "count": 8, "max_new_tokens": 64, "temperature": 1.0, "unseen": True}
    wins = judge and stats.win_rate(np.array(judge), np.zeros(8))
    judged = {"model": "j", "label": None, "prompts": 8, "unscored": 0, "win_rate": wins, "plain_win_rate": wins}
    forecast = {"skill": {"value": 0.3, "interval": (0.2, 0.4)}, "strange": measures["strange"], "thumbs": 99}
    forecast["change"] = None if change is None else {"value": change, "interval": (change - 0.03, change + 0.03)}
    return nothing() | {
        "supervised": sft,
        "held_out": {"rows": ROWS, "total_rows": ROWS, "trained_on": 0, "prompts": ROWS, "finite": True},
        "ranking": ranking.summarize(ranking.Rewarded(reward, length, labels, np.arange(ROWS))),
        "replies": measures,
        "forecast": None if sft else forecast | {"slices": {}},
        "judge": judge and judged | {"slices": {}},
    }
