"""Measure training with images on SmolVLM-256M: what it learns, and its speed beside TRL's.

`learn` runs configs/dpo_images.yaml, and again with the images dealt to the rows at random. `speed` times whole DPO
steps on the same pairs, each contender in a process of its own. From the checkout:
python -m scripts.images learn|speed
"""

import argparse
import io
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_align._data.files import demo_images
from scripts.benchmark_run import BETA, CLIP, LEARNING_RATE, Clock, peak_bytes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
SMALL = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}  # to learn sooner
WARM_UP = 1  # untimed steps of full size


def learn(folder: Path) -> None:
    rows = demo_images.rows()
    shuffled = random.Random(0).sample([row["image"] for row in rows], len(rows))
    for number, content in enumerate(shuffled):
        (folder / f"{number}.png").write_bytes(content)
    lines = [json.dumps(row | {"image": f"{number}.png"}) + "\n" for number, row in enumerate(rows)]
    (folder / "shuffled.jsonl").write_text("".join(lines))
    for name, source in {"as drawn": "demo-images", "shuffled": folder / "shuffled.jsonl"}.items():
        print(f"Images {name}:", flush=True)
        command = [sys.executable, "-m", "lit_align", "fit", "--config", "configs/dpo_images.yaml"]
        settings = [
            f"--data.train={source}",
            f"--model.processor_kwargs={json.dumps(SMALL)}",
            "--report.max_new_tokens=12",
        ]
        subprocess.run([*command, *settings, "--trainer.enable_progress_bar=false"], check=False)


def train_ours(rows: list[dict[str, Any]], pairs: int, clock: Clock, folder: str, micro_batch: int) -> None:
    import lightning as L

    from lit_align import AlignmentModule, PreferenceDataModule
    from lit_align.losses import DPO

    module = AlignmentModule(MODEL, loss=DPO(BETA), learning_rate=LEARNING_RATE, processor_kwargs=PROCESSOR)

    def tick(trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step > len(clock.ends):
            clock.tick()

    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        max_epochs=1,
        accumulate_grad_batches=pairs // micro_batch,
        gradient_clip_val=CLIP,
        callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_end=tick)],
        default_root_dir=folder,
        **quiet,
    )
    trainer.fit(module, PreferenceDataModule(rows, val_fraction=0, batch_size=micro_batch))


def train_trl(rows: list[dict[str, Any]], pairs: int, clock: Clock, folder: str, micro_batch: int) -> None:
    """Train with the tower frozen, as ours is."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

    from lit_align._models import towers

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    def as_chat(row: dict[str, Any]) -> dict[str, Any]:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        turns = {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}
        return turns | {"images": [Image.open(io.BytesIO(row["image"]))]}

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    towers.freeze(model)
    config = trl.DPOConfig(
        folder,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        beta=BETA,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        max_grad_norm=CLIP,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=pairs // micro_batch,
        max_length=None,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data, processor = Dataset.from_list(list(map(as_chat, rows))), AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=processor, callbacks=[Tick()]).train()


def timed(contender: str, pairs: int, steps: int) -> tuple[list[float], int]:
    """Return the seconds of each timed step, and the peak memory."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, clock = demo_images.rows()[: pairs * (WARM_UP + steps)], Clock(device)
    with tempfile.TemporaryDirectory() as folder:
        side, micro_batch = contender.split("-")
        train = train_ours if side == "ours" else train_trl
        train(rows, pairs, clock, folder, int(micro_batch))
    return np.diff([end["seconds"] for end in clock.ends[WARM_UP - 1 :]]).tolist(), peak_bytes(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["learn", "speed"])
    parser.add_argument("--pairs", type=int, default=4, help="in a timed step")
    parser.add_argument("--steps", type=int, default=3)
    contenders = ["ours-1", "ours-4", "trl-1", "trl-4"]
    parser.add_argument("--contenders", nargs="+", default=contenders, help="each with its micro-batch size")
    args = parser.parse_args()
    if args.what == "learn":
        with tempfile.TemporaryDirectory() as folder:
            learn(Path(folder))
        return
    for contender in args.contenders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(timed, contender, args.pairs, args.steps).result()
        each = ", ".join(f"{value:.1f}" for value in seconds)
        print(f"{contender}: {statistics.median(seconds):.1f} s a step ({each}), {peak / 2**30:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
