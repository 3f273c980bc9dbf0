"""Time the sampling of replies beside transformers' batched `generate`, on the same model, prompts and threads.

Both sides sample from the whole distribution at temperature 1. `generate` gets its prompts sorted by length, in batches
of each size that is named. Their replies differ by chance, so the table also gives the tokens that each side wrote.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align._core.batch import BatchSpec, Prompt
from lit_align._data.prompts import encode_prompts, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._generation import sampling


def ours(model: Any, tokenizer: Any, prompts: list[Prompt], max_new_tokens: int) -> int:
    """Sample a reply to each prompt, and return the number of tokens."""
    replies = sampling.generate(model, tokenizer, prompts, max_new_tokens, sampling.Randomness(range(len(prompts))))
    return sum(len(reply.ids) + reply.stopped for reply in replies)


def theirs(size: int, model: Any, tokenizer: Any, prompts: list[Prompt], max_new_tokens: int) -> int:
    """Do the same with transformers."""
    torch.manual_seed(0)
    ids, tokens = sorted((prompt.ids.tolist() for prompt in prompts), key=len), 0
    for at in range(0, len(ids), size):
        inputs = tokenizer.pad({"input_ids": ids[at : at + size]}, padding_side="left", return_tensors="pt")
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": max_new_tokens}
        output = model.generate(**inputs.to(model.device), **options)
        for reply in output[:, inputs["input_ids"].size(1) :].tolist():
            tokens += reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else len(reply)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="demo", help="anything that data.train takes")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=64, help="as in a report on a CPU")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[32, 64], help="of generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default bfloat16 on a GPU")
    given = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype or dtype, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    settings = DataSettings(train=given.data)
    read = read_prompts(settings, chat=True, takes_images=False)[: given.prompts]
    encoded = encode_prompts([each.example for each in read], BatchSpec(tokenizer, False, False), settings, 4096)
    prompts = [prompt for prompt in encoded if prompt is not None]
    print(f"{len(prompts)} prompts of {sum(map(len, prompts)):,} tokens; {device}, {torch.get_num_threads()} threads")

    sides: dict[str, Callable[..., int]] = {"lit_align": ours}
    sides |= {f"generate, batches of {size}": partial(theirs, size) for size in given.batch_sizes}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(1, given.rounds + 1):
        for name, side in sides.items():
            side(model, tokenizer, prompts[:4], 4)  # a warm-up
            start = time.perf_counter()
            tokens = side(model, tokenizer, prompts, given.max_new_tokens)
            seconds[name].append(time.perf_counter() - start)
            print(f"round {number}, {name}: {seconds[name][-1]:.1f} s for {tokens:,} tokens", flush=True)
    for name, times in seconds.items():
        print(f"{name}: {median(times):.1f} s, {median(times) / median(seconds['lit_align']):.2f} times lit_align's")


if __name__ == "__main__":
    main()
