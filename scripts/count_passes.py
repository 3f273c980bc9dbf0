"""Count KTO's token passes over one whole epoch, the reference's and the anchor's included.

A token counts once without gradient and three times with. The model is tiny, and only the adaptive KL estimate
depends on its weights.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import datasets
import lightning as L
from benchmark_run import Clock
from lightning.pytorch.callbacks import LambdaCallback
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align.losses import KTO


def count(args: argparse.Namespace) -> float:
    """Passes for each token of the rows that the epoch trains on."""
    tokenizer, clock = AutoTokenizer.from_pretrained(args.tokenizer), Clock("cpu")
    tokens: list[int] = []
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    reference = copy.deepcopy(policy)
    clock.watch(policy, reference)
    loss = KTO(kl_estimate="full" if args.full_kl else "adaptive")
    module = AlignmentModule(policy, reference=reference, tokenizer=tokenizer, loss=loss, cache_reference=args.cache)

    def before_a_step(_: Any, __: Any, batch: Any, *___: Any) -> None:
        tokens.extend(len(row.prompt) + len(row.reply.ids) for row in batch.rows)

    data = PreferenceDataModule(
        args.data, val_fraction=0, balance=args.balance, group_by_prompt=args.group, max_length=args.max_length
    )
    callback = LambdaCallback(on_train_batch_start=before_a_step)
    L.Trainer(max_epochs=1, accelerator="cpu", barebones=True, callbacks=[callback]).fit(module, data)
    return clock.passes / sum(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--balance", default="none")
    parser.add_argument("--max-length", type=int, default=512, help="longer rows are dropped")
    parser.add_argument("--cache", action="store_true", help="with model.cache_reference")
    parser.add_argument("--group", action="store_true", help="with data.group_by_prompt")
    parser.add_argument("--full-kl", action="store_true", help="otherwise the adaptive estimate")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder)  # no earlier run's reference scores
        print(f"{count(args):.2f} passes a token")


if __name__ == "__main__":
    main()
