import os
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from lit_align._core.errors import UserError
from lit_align.metrics import PairedMetrics, RewardAUROC, UnpairedMetrics

pytestmark = pytest.mark.filterwarnings("error")
number = st.floats(-1000, 1000, width=32)


def floats(metric):
    result = metric.compute()
    assert all(value.shape == () for value in result.values())
    return {name: value.item() for name, value in result.items()}


def means(columns):
    """What the metrics should give for lists of values by name."""
    result = {name: fmean(values) for name, values in columns.items() if values}
    if "rewards/chosen" in result and "rewards/rejected" in result:
        result["rewards/margins"] = result["rewards/chosen"] - result["rewards/rejected"]
    if "kl_raw" in result:
        result["kl"] = max(0, result["kl_raw"])
    return result | {f"count/{side}": len(columns[f"rewards/{side}"]) for side in ("chosen", "rejected")}


def unpaired(rows, **kwargs):
    """Rows of (reward, desirable, logp, loss, KL log-ratio), in uneven batches of which some are empty."""
    metric = UnpairedMetrics(**kwargs)
    for batch in torch.tensor(rows).view(-1, 5).tensor_split([1, 1, 4]) if rows else []:
        rewards, desirable, logps, loss, kl = batch.T
        metric.update(rewards, desirable.bool(), logps=logps, loss=loss, kl=kl)
    return metric


def unpaired_by_hand(rows):
    columns = {"loss": [row[3] for row in rows], "kl_raw": [row[4] for row in rows]}
    for side, label in (("chosen", True), ("rejected", False)):
        columns[f"rewards/{side}"] = [row[0] for row in rows if row[1] == label]
        columns[f"logps/{side}"] = [row[2] for row in rows if row[1] == label]
    return pytest.approx(means(columns), abs=1e-9)


def paired(rows):
    """Rows of (chosen reward, rejected reward, chosen logp, rejected logp, loss)."""
    metric = PairedMetrics()
    for batch in torch.tensor(rows).view(-1, 5).tensor_split([1, 1, 4]) if rows else []:
        chosen, rejected, chosen_logps, rejected_logps, loss = batch.T
        metric.update(chosen, rejected, chosen_logps=chosen_logps, rejected_logps=rejected_logps, loss=loss)
    return metric


def paired_by_hand(rows):
    names = ["rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected", "loss"]
    columns = {name: [row[i] for row in rows] for i, name in enumerate(names)}
    wins = [chosen - rejected > 1e-5 for chosen, rejected, *_ in rows]
    return pytest.approx(means(columns | {"rewards/accuracies": wins}), abs=1e-9)


def auroc(rows, seen):
    """Rows of (reward, desirable), of which the indices `seen` are visited."""
    metric = RewardAUROC(len(rows))
    rewards, desirable = torch.tensor([row[0] for row in rows]), torch.tensor([row[1] for row in rows])
    for index in torch.tensor(seen).split(3) if seen else []:
        metric.update(index, rewards[index], desirable[index])
    return metric


def auroc_by_sklearn(rows, seen):
    rewards, labels = ([rows[i][column] for i in set(seen)] for column in (0, 1))
    return pytest.approx({"rewards/auroc": roc_auc_score(labels, rewards)} if len(set(labels)) == 2 else {})


@settings(max_examples=40)
@given(st.lists(st.tuples(number, st.booleans(), number, number, number), max_size=9))
def test_unpaired_means(rows):
    assert floats(unpaired(rows)) == unpaired_by_hand(rows)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[number] * 5), max_size=9))
def test_paired_means(rows):
    assert floats(paired(rows)) == paired_by_hand(rows)


@settings(max_examples=60)
@given(st.data())
def test_auroc_equals_sklearn_with_ties_large_rewards_and_repeats(data):
    reward = st.sampled_from([-0.1, 0.0, 0.1, 50.0, 60.0]) | number
    rows = data.draw(st.lists(st.tuples(reward, st.booleans()), min_size=2, max_size=12))
    index = st.integers(0, len(rows) - 1)
    seen = [*range(data.draw(index), len(rows)), *data.draw(st.lists(index, max_size=12))]
    assert floats(auroc(rows, seen)) == auroc_by_sklearn(rows, seen)


def test_optional_values_are_left_out_and_minus_one_is_undesirable():
    metric = UnpairedMetrics()
    metric.update(torch.tensor([1.0, 4.0], requires_grad=True), torch.tensor([-1, -1]), kl=torch.tensor([3.0, -5, -1]))
    assert floats(metric) == {"rewards/rejected": 2.5, "kl_raw": -1, "kl": 0, "count/chosen": 0, "count/rejected": 2}


def test_calling_a_metric_gives_the_batch_and_keeps_the_total():
    metric = PairedMetrics()
    metric(torch.ones(3), torch.zeros(3))
    assert metric(torch.zeros(1), torch.ones(1))["rewards/accuracies"] == 0
    assert floats(metric)["rewards/accuracies"] == 0.75


@pytest.mark.parametrize("cast", [lambda m: m.bfloat16(), lambda m: m.to(torch.bfloat16), lambda m: m.to("cpu").half()])
def test_a_cast_of_the_owner_leaves_sums_exact_and_nothing_is_saved(cast):
    owner = torch.nn.ModuleList([PairedMetrics()])
    owner[0].update(torch.full((1000,), 1001.0), torch.zeros(1000))
    cast(owner)
    owner[0].update(torch.zeros(1).bfloat16(), torch.zeros(1).bfloat16())
    assert floats(owner[0])["count/chosen"] == 1001 and floats(owner[0])["rewards/chosen"] == 1000
    owner[0].reset()
    owner[0].update(torch.ones(257), torch.zeros(257))
    assert floats(owner[0])["count/chosen"] == 257
    assert not owner.state_dict()


def test_update_never_reads_a_value():
    """Tensors on the meta device have no values, so a host sync or a boolean index raises."""
    x = torch.zeros(3, device="meta")
    metrics = torch.nn.ModuleList([UnpairedMetrics(), PairedMetrics(), RewardAUROC(5)]).to("meta")
    metrics[0].update(x, x.bool(), logps=x, loss=x, kl=x)
    metrics[1].update(x, x, chosen_logps=x, rejected_logps=x, loss=x)
    metrics[2].update(x.long(), x, x.bool())
    metrics.to_empty(device="cpu")
    assert [sum(floats(metric).values()) for metric in metrics] == [0, 0, 0]


def test_usable_after_a_reset_in_inference_mode():
    metric = RewardAUROC(2)
    with torch.inference_mode():
        metric.reset()
    metric.update(torch.arange(2), torch.tensor([2.0, 1.0]), torch.tensor([True, False]))
    assert floats(metric) == {"rewards/auroc": 1}


def test_bad_shapes_are_refused():
    with pytest.raises(UserError, match="one value per example"):
        UnpairedMetrics().update(torch.zeros(3), torch.ones(3), loss=torch.tensor(0.5))
    with pytest.raises(UserError, match="one value per example"):
        PairedMetrics().update(torch.zeros(3), torch.zeros(3, 1))
    with pytest.raises(UserError, match="num_rows"):
        RewardAUROC(-1)


def on_one_of_two_ranks(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    warnings.simplefilter("error")
    rows = [(0.5 * (i % 4), i < 3, -1.0 - i, 0.25 * i, 2.0 - i) for i in range(8)]

    def synced(metric):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            mock.patch.multiple(dist, barrier=None, all_gather=None),
        ):
            result = floats(metric)
        assert all_reduce.call_count == 1
        return result

    for cut in (3, 1, 0):  # one label a rank; uneven; rank 0 never updates
        mine = [range(cut), range(cut, 8)][rank]
        assert synced(unpaired([rows[i] for i in mine])) == unpaired_by_hand(rows)
        assert synced(paired([rows[i] for i in mine])) == paired_by_hand(rows)
        assert synced(auroc(rows, [*mine, *[2, 5][: cut * 2]])) == auroc_by_sklearn(rows, range(8))
    assert synced(unpaired(rows[:3] if rank else [])) == unpaired_by_hand(rows[:3])
    assert floats(unpaired(rows[rank::2], sync_on_compute=False)) == unpaired_by_hand(rows[rank::2])

    metric = unpaired(rows[rank::2])  # a second compute, with new rows on one rank only
    synced(metric)
    if rank:
        metric.update(torch.ones(1), torch.ones(1))
    assert synced(metric)["count/chosen"] == 4
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    command = [sys.executable, "-m", "tests.test_metrics", str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[1], env=env) for rank in "01"]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    on_one_of_two_ranks(int(sys.argv[2]), sys.argv[1])
