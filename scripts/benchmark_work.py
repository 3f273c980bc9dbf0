"""The work that benchmark.py hands to every contender: a model, steps of token rows, and the FLOPs they need."""

import random
import string
from argparse import Namespace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import seed_everything
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lit_align import PreferenceDataModule
from lit_align._core.batch import BatchSpec, Row
from lit_align._core.errors import UserError
from lit_align._models.tokenizer import load_tokenizer

# One step is a list of rows. A row has `prompt`, `completions` (one or two), `desirable` and `partner` (or None).
Steps = list[list[dict[str, Any]]]


def _shape(kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return {"model_type": kind, **dict(zip((*names, "num_key_value_heads"), sizes, strict=True)), **more}


SHAPES = {
    "random-1b": _shape("llama", 128256, 2048, 8192, 16, 32, 8),  # Llama 3.2 1B
    "random-qwen3.5": _shape(
        "qwen3_5_text", 248320, 256, 896, 24, 2, 1, linear_num_key_heads=4, linear_num_value_heads=4
    ),
    "random-tiny": _shape("llama", 512, 64, 128, 2, 4, 2),
}
SHORT = 2  # tokens of each prompt and completion in the first warm-up step
MOST_BATCHES = 1000  # of a file, to find the typical ones among


def local_model(args: Namespace, folder: Path) -> tuple[str, str]:
    """Where the contenders find the model and the tokenizer. Random weights are drawn once, for all of them."""
    if args.model not in SHAPES:
        return args.model, args.tokenizer or args.model
    path = str(folder / "model")
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[args.model], tie_word_embeddings=True, max_position_embeddings=131072)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    names = ["<pad>", "<s>", "</s>", *string.ascii_letters]  # made-up rows are token ids, so any tokenizer will do
    words = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained(path)
    return path, args.tokenizer or path


def build_steps(args: Namespace, model: str, tokenizer: str) -> tuple[Steps, Steps]:
    """The warm-up steps and the timed ones. The first is on short rows: it is there to allocate the optimizer."""
    spec = BatchSpec(load_tokenizer(tokenizer), paired=args.loss == "dpo", needs_kl=args.loss == "kto")
    vocabulary = AutoConfig.from_pretrained(model).get_text_config().vocab_size
    if len(spec.tokenizer) > vocabulary and args.model not in SHAPES:
        raise UserError(f"The tokenizer has {len(spec.tokenizer):,} tokens and the model only {vocabulary:,}.")
    rng = random.Random(args.seed)

    def made_up(prompt: list[int], completion: list[int]) -> list[dict[str, Any]]:
        def tokens(lengths: list[int]) -> list[int]:
            return rng.choices(range(3, vocabulary), k=rng.randint(min(lengths), max(lengths)))

        return [
            {
                "prompt": tokens(prompt),
                "completions": [tokens(completion) for _ in range(1 + spec.paired)],
                "desirable": spec.paired or i % 2 == 0,
                "partner": tokens(completion) if spec.needs_kl else None,
            }
            for i in range(args.batch_size)
        ]

    total = args.warmup + args.steps
    if args.data:
        steps = _from_data(args, spec, vocabulary)
    else:
        steps = [made_up(args.prompt_tokens, args.completion_tokens) for _ in range(total)]
    return [made_up([SHORT], [SHORT]), *steps[args.steps :]], steps[: args.steps]


def _from_data(args: Namespace, spec: BatchSpec, vocabulary: int) -> Steps:
    """The most typical batches of a real epoch, the timed ones first. Unbalanced as in TRL, so that no row repeats."""
    seed_everything(args.seed, verbose=False)
    data = PreferenceDataModule(
        args.data,
        val_fraction=0,
        batch_size=args.batch_size,
        balance="none",
        max_length=args.max_length,
        group_by_prompt=args.group_by_prompt,
        group_by_conversation=args.group_by_conversation,
        spec=spec,
    )
    data.setup("fit")
    total = args.warmup + args.steps
    full = (list(batch.rows) for batch in data.train_dataloader() if len(batch) == args.batch_size)
    batches = list(islice(full, max(total, MOST_BATCHES)))
    if len(batches) < total:
        raise UserError(f"{args.data} fills {len(batches)} batches, and {total} are needed. Lower --steps.")
    if spec.needs_kl and batches[0][0].partner is None:
        raise UserError(f"{args.data} has only one prompt, and KTO's KL estimate needs two.")
    ranked = typical_first(batches)

    def ids(tokens: np.ndarray) -> list[int]:
        return (tokens.astype(int) % vocabulary).tolist()  # a random model may know fewer than its tokenizer

    return [
        [
            {
                "prompt": ids(row.prompt.ids),
                "completions": [ids(completion.ids) for completion in row.replies],
                "desirable": bool(row.desirable),
                "partner": ids(row.partner.ids) if row.partner else None,
            }
            for row in batches[at]
        ]
        for at in sorted(ranked[: args.steps]) + ranked[args.steps : total]
    ]


def typical_first(batches: list[list[Row]]) -> list[int]:
    """The batches' numbers, by how near they lie to the mean in all that decides either side's cost.

    Lengths have a long tail, so a few batches taken by chance would say little about an epoch.
    """

    def sizes(rows: list[Row]) -> list[int]:
        prompts = {row.prompt.key: len(row.prompt) for row in rows}
        replies = {(row.prompt.key, ids.tobytes()): len(ids) for row in rows for ids, _ in row.replies}
        own = [len(row.prompt) + max(len(ids) for ids, _ in row.replies) for row in rows]
        partners = [len(row.prompt) + len(row.side("partner").ids) for row in rows]
        padded = [
            size * sum(max(lengths[at : at + size]) for at in range(0, len(rows), size))
            for lengths in (own, partners)
            for size in (1, 2, len(rows))
        ]
        return [sum(prompts.values()), sum(replies.values()), *padded]

    table = np.array([sizes(rows) for rows in batches])
    return np.argsort(np.square(np.log(table / table.mean(0))).sum(1), kind="stable").tolist()


def useful_flops(model: str, steps: Steps, cached: bool) -> float:
    """The matrix products that the steps need, with a backward pass as two forward ones.

    Each distinct prompt and completion of a step counts once. Padding, recomputation, masked attention, the head on
    prompt tokens and the optimizer do not count.
    """
    config = AutoConfig.from_pretrained(model).get_text_config()
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(config)
    head = shell.get_output_embeddings()
    body = sum(
        # Stacked experts are 3-D, and a token meets only some of them.
        weight.numel() if weight.ndim == 2 else weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))
        for module in shell.modules()
        if module is not head and not isinstance(module, torch.nn.Embedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    )
    heads = config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    window = getattr(config, "sliding_window", None) or float("inf")  # taken for all layers, which can only undercount

    def forward(start: int, length: int, scored: bool) -> float:
        keys = sum(min(position + 1, window) for position in range(start, start + length))
        return 2 * length * (body + scored * head.weight.numel()) + 4 * config.num_hidden_layers * width * keys

    reference = 0 if cached else 1
    total = 0.0
    for rows in steps:
        prompts = {tuple(row["prompt"]) for row in rows}
        trained = {(tuple(row["prompt"]), tuple(ids)) for row in rows for ids in row["completions"]}
        mismatched = {(tuple(row["prompt"]), tuple(row["partner"])) for row in rows if row["partner"]} - trained
        # The last token of a prompt predicts the first of its completion, and the last of that predicts nothing.
        total += (3 + reference) * sum(forward(0, len(prompt) - 1, False) for prompt in prompts)
        for passes, branches in ((3, trained), (1, mismatched)):
            total += (passes + reference) * sum(forward(len(prompt) - 1, len(ids), True) for prompt, ids in branches)
    return total
