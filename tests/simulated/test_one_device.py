"""What a job holds on a simulated device, and how often the host waits for it."""

from collections import Counter

import lightning as L
import pytest
import torch

from lit_align import AlignmentModule, collate
from lit_align.losses import DPO, KTO
from tests import single, tiny
from tests.ranks import run, write_rows
from tests.simulated import machine

ON_THE_GPU = {"accelerator": "cuda", "precision": "bf16-mixed"}


class WaitsByBatch(L.Callback):
    """Notes where the host waited from the start of each training batch to that of the next."""

    def __init__(self):
        self.waits = []

    def on_train_batch_start(self, *_):
        self.waits.append(Counter(machine.waits))
        machine.waits.clear()


@pytest.mark.parametrize(("loss", "settings"), [(KTO, {}), (DPO, {"lora": {"r": 2}})])
def test_the_host_never_waits_in_a_micro_step_and_seldom_in_a_step(llama, loss, settings):
    counter = WaitsByBatch()
    options = {"max_steps": 3, "accumulate_grad_batches": 3, "gradient_clip_val": 1, "callbacks": [counter]}
    module = AlignmentModule(llama, loss=loss(), **settings)
    single.fit(module, tiny.pairs(16), {"batch_size": 2}, **options, **ON_THE_GPU)
    first, middle, last = counter.waits[4:7]  # of the second step
    assert not middle, str(middle)
    assert (first + last).total() <= 4, str(dict(first + last))


def test_the_rehearsal_holds_what_a_step_holds(tmp_path):
    peaks = []

    def note(*_):
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    wide = tiny.save(tmp_path, hidden_size=128, intermediate_size=512)
    callback = L.pytorch.callbacks.LambdaCallback(on_fit_start=note, on_train_epoch_start=note, on_train_end=note)
    single.fit(
        AlignmentModule(wide, loss=DPO()),
        tiny.pairs(6),
        {"batch_size": 2},
        max_epochs=1,
        callbacks=[callback],
        **ON_THE_GPU,
    )
    _, rehearsed, trained = peaks
    assert 0.97 * trained <= rehearsed <= 1.3 * trained


def test_after_a_fit_the_module_generates_on_its_gpu_and_scores_wherever_it_is(llama):
    module = AlignmentModule(llama, loss=DPO())
    single.fit(module, tiny.pairs(2), max_steps=1, devices=[1], **ON_THE_GPU)
    seen = set()
    module.policy.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.add(str(ids[0].device)))
    module.generate(["Hi"], max_new_tokens=2)
    assert seen == {"cuda:1"}
    batch = collate([{"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}])
    expected = single.ids_logp(module.policy, [5, 6], [7, 8])
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16), ("cuda", torch.float32)):
        logp = module.to(device, dtype).score(batch).chosen.logp
        assert (logp.device.type, logp.item()) == (device, pytest.approx(expected, abs=0.1))


def test_compare_runs_on_the_gpu_that_is_named(llama, tmp_path):
    torch.cuda.reset_peak_memory_stats(1)
    before = torch.cuda.max_memory_allocated(1)
    options = {"model.policy": llama, "model.reference": llama, "trainer.accelerator": "cuda", "trainer.devices": [1]}
    result = run(tmp_path, options | {"data.test": write_rows(tmp_path / "rows.jsonl", tiny.thumbs(1, 1))}, "compare")
    assert result.error is None
    assert torch.cuda.max_memory_allocated(1) > before
