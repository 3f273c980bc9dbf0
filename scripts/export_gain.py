"""Measure how much of the gain in a run's fp32 weights its exports keep, once they are loaded in bfloat16.

Trains with the command line, and scores each folder with transformers' own forward pass.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._data.tokens.split import Split
from lit_align.losses import DPO

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = {
    "full": ["--model.learning_rate=5e-6"],
    "lora": ["--model.learning_rate=5e-5", "--model.lora={r: 16}"],
    "bf16": ["--model.learning_rate=5e-7", "--trainer.precision=bf16-mixed"],  # the rate of dpo_8b_full.yaml
}


def lit_align(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "lit_align", *arguments], check=True, stdout=sys.stderr)


@torch.no_grad()
def margin(source: str | Path, split: Split, dtype: torch.dtype = torch.bfloat16) -> float:
    """Return the mean of the chosen reply's log-probability less the rejected one's, with weights in `dtype`."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).float()  # a CPU is slow in bfloat16
    total = 0.0
    for row in (split[i] for i in range(len(split))):
        for sign, reply in ((1, row.side("reply")), (-1, row.side("rejected"))):
            ids = torch.tensor([*row.prompt.ids, *reply.ids])
            logits = model(ids[None]).logits[0, len(row.prompt) - 1 : -1].float()
            logps = logits.log_softmax(-1).gather(1, ids[len(row.prompt) :, None])[:, 0]
            total += sign * logps[reply.scored].sum().item()
    return total / len(split)


def validated_gain(run: Path) -> float:
    """Return the last validation's margin in nats. The logged one is scaled by beta."""
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    margins = [float(row["val/rewards/margins"]) for row in rows if row["val/rewards/margins"]]
    return margins[-1] / DPO().beta


def train_and_export(name: str, root: Path) -> tuple[float, dict[str, Path]]:
    """Return a run's validated gain, and its folders by how they were written."""
    in_root = f"--trainer.default_root_dir={root}"
    model = [f"--model.policy={MODEL}", "--model.loss=DPO", *RUNS[name]]
    length = ["--data.batch_size=4", "--trainer.max_steps=20", "--report.prompts=0", "--report.require=none"]
    lit_align("fit", in_root, "--data.train=demo", "--data.val_fraction=0.1", *model, *length)
    run = root / "lightning_logs" / "version_0"
    merge = ["--merge"] if name == "lora" else []
    lit_align("export", in_root, "--ckpt_path=last", f"--output={root / 'export'}", *merge)
    lit_align("export", in_root, "--ckpt_path=last", f"--output={root / 'exact'}", "--dtype=float32", *merge)
    folders = {"model/": run / "model", "export": root / "export", "float32, rounded to nearest": root / "exact"}
    return validated_gain(run), folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    names = parser.parse_args().runs
    data = PreferenceDataModule("demo", val_fraction=0.1)
    data.prepare_splits("fit", AlignmentModule(MODEL, loss=DPO()).batch_spec)
    split = data.splits["val"]
    start = margin(MODEL, split)
    for name in names:
        with tempfile.TemporaryDirectory() as root:
            validated, folders = train_and_export(name, Path(root))
            exact = margin(Path(root) / "exact", split, torch.float32) - start
            print(f"{name}, on {len(split)} pairs: {exact:.2f} nats in fp32, {validated:.2f} validated", flush=True)
            for how, folder in folders.items():
                gain = margin(folder, split) - start
                print(f"  {how}: {gain:.2f} nats, {gain / exact:.0%}", flush=True)


if __name__ == "__main__":
    main()
