"""One timed run of one contender. benchmark.py starts it in a process of its own, on a folder that holds job.json."""

import json
import os
import sys
import time
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lit_align._core.batch import Prompt

LEARNING_RATE, BETA, CLIP = 1e-6, 0.1, 1.0
LORA = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class Clock:
    """Notes when each optimizer step ends, so that the gaps hold all of a step: loading and logging too.

    It also counts the tokens that enter a model, padding included: once without gradient, and three times with.
    """

    def __init__(self, device: str) -> None:
        self.device, self.passes = device, 0
        self.ends: list[dict[str, float]] = []

    def watch(self, *models: Any) -> None:
        for model in filter(None, models):
            model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        self.passes += inputs[0].numel() * (3 if torch.is_grad_enabled() else 1)

    def tick(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.ends.append({"seconds": time.perf_counter(), "cpu_seconds": time.process_time(), "passes": self.passes})


def check_settings(job: SimpleNamespace, policy: Any, reference: Any, optimizer: torch.optim.Optimizer) -> None:
    """Both libraries have defaults of their own. A comparison in which one of them won out is void."""
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
    assert policy.dtype == torch.float32
    assert policy.is_gradient_checkpointing == job.gradient_checkpointing
    assert (reference is None) == (job.cache_reference or job.lora)
    assert hasattr(policy, "peft_config") == job.lora
    assert torch.get_num_threads() == job.threads


def train_ours(job: SimpleNamespace, folder: Path, clock: Clock) -> dict[str, Any]:
    import csv

    import lightning as L
    from lightning.pytorch.loggers import CSVLogger
    from torch.utils.data import DataLoader

    from lit_align import AlignmentModule
    from lit_align._core.batch import Completion, PreparedData, Row
    from lit_align._data.batches.loader import loader_arguments
    from lit_align._data.batches.sampler import Shuffle, StepLayout, StepSampler
    from lit_align.losses import DPO, KTO

    def completion(ids: list[int]) -> Completion:
        return Completion(np.array(ids), np.ones(len(ids), dtype=bool))

    class Split(list):
        shares = None

        def __init__(self, rows: list[dict[str, Any]]) -> None:
            for number, row in enumerate(rows, 1):
                reply, *rejected = map(completion, row["completions"])
                partner = completion(row["partner"]) if row["partner"] else None
                self.append(
                    Row(
                        Prompt(np.array(row["prompt"])),
                        reply,
                        row["desirable"],
                        next(iter(rejected), None),
                        partner,
                        f"row:{number}",
                    )
                )
            self.fingerprint = sha256(json.dumps(rows).encode()).hexdigest()
            self.desirable = np.array([row["desirable"] for row in rows])
            self.tokens = np.array([len(row["prompt"]) + sum(map(len, row["completions"])) for row in rows])
            self.partner_tokens = np.array([len(row["partner"] or ()) for row in rows])
            self.group = np.array([hash(tuple(row["prompt"])) for row in rows])

        def same_rows(self, fingerprint: str) -> bool:
            return fingerprint == self.fingerprint

    class AsGiven(Shuffle):
        def order(self, split: Any, epoch: int) -> np.ndarray:
            return np.arange(len(split))

    split: Any = Split([row for step in job.warmup + job.timed for row in step])
    variant = job.contender.removeprefix("ours").removeprefix("-")
    budget = int(variant) if variant.isdigit() else None
    layout = StepLayout(job.batch_size, global_batch_size=budget and job.batch_size, max_tokens=budget)
    sampler = StepSampler(
        split,
        layout,
        AsGiven(0, group_by_prompt=job.loss == "dpo" if job.group_by_prompt is None else job.group_by_prompt),
    )
    sampler.work_out_accumulation(epochs=1)

    class Data(L.LightningDataModule, PreparedData):
        splits = {"train": split}  # what cache_reference scores first
        batch_size, max_tokens = job.batch_size, budget

        def train_dataloader(self) -> DataLoader:
            return DataLoader(**loader_arguments(sampler, num_workers=0))

    class Tick(L.Callback):
        def on_train_start(self, *_: Any) -> None:
            clock.watch(module.policy, module.reference)

        def on_train_batch_end(self, *_: Any) -> None:
            if trainer.global_step > len(clock.ends):
                clock.tick()

    module = AlignmentModule(
        job.model,
        tokenizer=job.tokenizer,
        loss=DPO(BETA) if job.loss == "dpo" else KTO(BETA),
        learning_rate=LEARNING_RATE,
        lr_scheduler="constant",
        lora=LORA if job.lora else None,
        cache_reference=job.cache_reference,
        gradient_checkpointing=job.gradient_checkpointing,
        compile=job.compile,
        anchor=job.anchor,
    )
    logger = CSVLogger(folder)
    trainer = L.Trainer(
        accelerator=job.device,
        devices=1,
        precision=job.precision,
        max_epochs=1,
        accumulate_grad_batches=sampler.layout.accumulation,
        gradient_clip_val=CLIP,
        logger=logger,
        log_every_n_steps=1,
        callbacks=[Tick()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    trainer.fit(module, datamodule=Data())
    check_settings(job, module.policy, module.reference, trainer.optimizers[0])
    with open(f"{logger.log_dir}/metrics.csv") as file:
        losses = [float(line["train/loss"]) for line in csv.DictReader(file) if line["train/loss"]]
    return {"losses": losses, "scoring": module.run_state().scoring_path}


def train_trl(job: SimpleNamespace, folder: Path, clock: Clock) -> dict[str, Any]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback

    paired = job.loss == "dpo"
    base: Any = trl.DPOTrainer if paired else trl.KTOTrainer

    class Trainer(base):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset  # it holds the tokens, order and KL partners that the other side gets

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    def columns(row: dict[str, Any]) -> dict[str, Any]:
        if paired:
            return dict(zip(("chosen_ids", "rejected_ids"), row["completions"], strict=True))
        return {"completion_ids": row["completions"][0], "KL_completion_ids": row["partner"], "label": row["desirable"]}

    warmup, timed = ([row for step in steps for row in step] for steps in (job.warmup, job.timed))
    if paired and job.contender != "trl":  # the best that grouping by length can do. TRL's KTO does not allow it
        timed.sort(key=lambda row: -len(row["prompt"]) - max(map(len, row["completions"])))
    config = (trl.DPOConfig if paired else trl.KTOConfig)(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "float32", "device_map": None},
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16-mixed",
        beta=BETA,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=CLIP,
        gradient_checkpointing=job.gradient_checkpointing,
        precompute_ref_log_probs=job.cache_reference,
        precompute_ref_batch_size=1,  # not timed, and the least work
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.batch_size // job.micro_batch,
        train_sampling_strategy="sequential",
        max_length=None,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(
        job.model,
        args=config,
        train_dataset=Dataset.from_list([{"prompt_ids": row["prompt"]} | columns(row) for row in warmup + timed]),
        processing_class=AutoTokenizer.from_pretrained(job.tokenizer),
        peft_config=LoraConfig(**LORA) if job.lora else None,
        callbacks=[Tick()],
    )
    clock.watch(trainer.model, trainer.ref_model)
    trainer.train()
    check_settings(job, trainer.model, trainer.ref_model, trainer.optimizer.optimizer)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"losses": losses, "scoring": f"padded, {trainer.model.config._attn_implementation}"}


def peak_bytes(device: str) -> int:
    """Tensors on a GPU. On a CPU, the whole process."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # getrusage would include the parent's peak there
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(folder: Path) -> None:
    job = SimpleNamespace(**json.loads((folder / "job.json").read_text()))
    torch.set_num_threads(job.threads)
    clock = Clock(job.device)
    result = (train_ours if job.contender.startswith("ours") else train_trl)(job, folder, clock)
    losses, untimed = result["losses"], len(job.warmup)
    assert len(clock.ends) == len(losses) == untimed + len(job.timed), "a trainer did not take the planned steps"
    result |= {name: np.diff([end[name] for end in clock.ends[untimed - 1 :]]).tolist() for name in clock.ends[0]}
    result |= {"losses": losses[untimed:], "peak_bytes": peak_bytes(job.device)}
    (folder / "result.json").write_text(json.dumps(result))


def as_process(folder: Path) -> None:
    """`main`, with its output and its caches in the folder."""
    import datasets

    with open(folder / "log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    main(folder)
