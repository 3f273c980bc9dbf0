"""Measure whether the fast defaults cost learning: train with each alone and with none, over several seeds.

From the checkout: python -m scripts.compare_defaults TRAIN VAL, on JSONL chats in TRL's columns, labelled or paired.
Each run prints one line as it ends. Without --model, all start from a small Llama that is trained here, in minutes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lit_align import AlignmentModule, PreferenceDataModule, collate
from lit_align.losses import DPO, KTO

WAYS = ("plain", "adaptive", "grouped", "budget", "micro-batch")  # the last takes KL partners from the batch
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"


class PartnersFromTheBatch(AlignmentModule):
    """The same rows through `collate`, which takes each row's partner from its batch."""

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        rows = [{"prompt_ids": r.prompt.ids, "completion_ids": r.reply.ids, "label": r.desirable} for r in batch.rows]
        return super().training_step(collate(rows), batch_idx)


def small_model(train: str, folder: str) -> str:
    """A language model of 0.4M parameters that has read the training file's text, and none of its labels."""
    rows = [json.loads(line) for line in Path(train).read_text(encoding="utf-8").splitlines()]
    chats = [row["prompt"] + row[side] for row in rows for side in ("completion", "chosen", "rejected") if side in row]
    texts = sorted({"\n".join(turn["content"] for turn in chat) + "</s>" for chat in chats})
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, vocab_size=2000, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="</s>")
    stream = torch.tensor([token for text in texts for token in tokenizer(text).input_ids])
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, eos_token_id=0, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(600):
        ids = stream[torch.randint(len(stream) - 128, (16, 1)) + torch.arange(128)]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train(way: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    L.seed_everything(seed, verbose=False)
    kind = PartnersFromTheBatch if way == "micro-batch" else AlignmentModule
    loss = DPO() if args.loss == "dpo" else KTO(kl_estimate="adaptive" if way == "adaptive" else "full")
    cache = kind is AlignmentModule
    module = kind(
        args.model, chat_template=TEMPLATE, loss=loss, learning_rate=args.learning_rate, cache_reference=cache
    )
    z: list[float] = []
    shares: list[float] = []

    def note(trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == len(z):  # a micro-step that ends no optimizer step
            return
        shares.append(float(trainer.callback_metrics.get("train/kl_share", 1)))
        z.append(float(trainer.callback_metrics.get("train/kl", 0)) if shares[-1] == 1 else 0.0)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    quiet: dict[str, Any] = dict.fromkeys(off, False)
    callbacks: list[L.Callback] = [LambdaCallback(on_train_batch_end=note)]
    trainer = L.Trainer(max_steps=args.steps, limit_val_batches=0, gradient_clip_val=1, callbacks=callbacks, **quiet)
    data = PreferenceDataModule(
        args.train,
        test=args.val,
        val_fraction=0,
        max_length=args.max_length,
        batch_size=args.batch_size,
        group_by_prompt=way == "grouped",
        max_tokens=4 * args.max_length if way == "budget" else None,
    )
    trainer.fit(module, data)
    (tested,) = trainer.test(module, data, verbose=False)
    names = ("accuracies" if args.loss == "dpo" else "auroc", "margins")
    figures = {name: round(tested[f"test/rewards/{name}"], 4) for name in names}
    rows = len(data.splits["train"]), len(data.splits["test"])
    return {"way": way, "seed": seed, **figures, "partners scored": sum(shares) / len(shares), "rows": rows, "z": z}


def compare(args: argparse.Namespace) -> None:
    for seed in range(args.seeds):
        runs = {}
        for way in dict.fromkeys(["plain", *args.ways]):
            run = runs[way] = train(way, seed, args)
            differs = [abs(ours - full) > 1e-3 for ours, full in zip(run["z"], runs["plain"]["z"], strict=True)]
            shares = {"z is 0": run["z"].count(0) / len(differs), "z differs from full": sum(differs) / len(differs)}
            print(json.dumps({name: value for name, value in run.items() if name != "z"} | shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model")
    parser.add_argument("--loss", choices=["kto", "dpo"], default="kto")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["adaptive", "grouped", "budget"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.model = args.model or small_model(args.train, folder)
        compare(args)


if __name__ == "__main__":
    main()
