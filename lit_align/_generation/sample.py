"""The `sample` command: a model's own replies, judged, as rows to train on."""

import json
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import lightning as L
import numpy as np
import torch
import xxhash

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._core.plain_values import plain_value
from lit_align._core.ranks import gather_ranks, is_first_rank, launcher_plugins
from lit_align._core.secrets import without_secrets
from lit_align._core.storage import located, new_output
from lit_align._data.prepare import uses_template
from lit_align._data.prompts import encode_prompts, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._generation.journal import Journal
from lit_align._generation.judge import Judge
from lit_align._generation.sampling import prompt_room
from lit_align._generation.scored_rows import Answered, Asked, Options, answer, scored_by
from lit_align._models.fingerprint import fingerprint
from lit_align._models.inference import load_for_inference
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings


def sample(given: Any, settings: ModelSettings, spec: BatchSpec, data: DataSettings, devices: dict[str, Any]) -> None:
    """Write the scored rows that the command's flags, `given`, ask for."""
    options = Options(given.n, given.max_new_tokens, given.temperature, given.top_p, int(given.seed_everything or 0))
    if given.judge_label and not given.judge:
        raise UserError("--judge_label is set, and --judge is not. Name the judge.")
    with new_output(given.output, folder=False) if is_first_rank() else nullcontext():
        _sample(given, options, settings, spec.tokenizer, _prompts(spec, data, options), devices)


def _sample(
    given: Any, options: Options, settings: ModelSettings, tokenizer: Any, prompts: list[Asked], devices: dict[str, Any]
) -> None:
    dtype = Placement(precision=devices["precision"]).compute_dtype
    fabric = L.Fabric(
        **{name: value for name, value in devices.items() if name != "precision"}, plugins=[*launcher_plugins()]
    )
    fabric.launch()
    device, ranks = fabric.device, fabric.world_size
    judge = Judge(given.judge, given.judge_label, device) if given.judge else None
    model = load_for_inference(settings.policy, tokenizer, device, dtype, settings.quantize, settings.model_kwargs)

    chunks = [prompts[at : at + options.chunk_size] for at in range(0, len(prompts), options.chunk_size)]
    journal = Journal(located(given.output), _key(settings, prompts, options, dtype) if fabric.is_global_zero else "")
    done = fabric.broadcast(journal.open() if fabric.is_global_zero else 0)
    for start in range(done, len(chunks), ranks):
        fabric.print(f"Sampling: {start * options.chunk_size:,} of {len(prompts):,} prompts are done", flush=True)
        mine = start + fabric.global_rank
        rows = answer(model, tokenizer, judge, chunks[mine], options, given.batch_tokens) if mine < len(chunks) else []
        for chunk in gather_ranks(rows, ranks):
            if chunk and fabric.is_global_zero:
                journal.add(chunk)
    if fabric.is_global_zero:
        answers = [scored_by(judge, chunk) for chunk in journal.chunks()]
        journal.finish([answered.row for chunk in answers for answered in chunk])
        summary = _summary([answered for chunk in answers for answered in chunk], options)
        print(
            f"Wrote {len(prompts):,} rows of {options.n} replies to {without_secrets(given.output)}", *summary, sep="\n"
        )
    fabric.barrier()


def _prompts(spec: BatchSpec, settings: DataSettings, options: Options) -> list[Asked]:
    """Return the prompts in the tokens that `fit` gives them."""
    if settings.train is None:
        raise UserError("There are no prompts to answer. Give data.train.")
    limit, chat = settings.token_limit(None), uses_template(settings, spec.tokenizer)
    if spec.max_positions:
        limit = min(limit, prompt_room(spec.max_positions, options.max_new_tokens))
    examples, prompts = read_prompts(settings, spec.tokenizer), []
    for number, (example, prompt) in enumerate(
        zip(examples, encode_prompts(examples, spec, settings, limit), strict=True)
    ):
        if prompt is not None:
            extras = {"tools": example.tools, "chat_template_kwargs": example.template_kwargs}
            row = {"prompt": example.prompt} | {name: value for name, value in extras.items() if value}
            prompts.append(Asked(row, prompt, number, plain=not (chat or example.is_chat)))
    why = "data.max_length" if limit == settings.max_length else "the model's positions, less --max_new_tokens"
    if not prompts:
        raise UserError(f"data.train holds no prompt of under {limit:,} tokens ({why}).")
    if len(prompts) < len(examples) and is_first_rank():
        left_out = f"{len(examples) - len(prompts):,} of {len(examples):,} prompts"
        print(f"Warning: {left_out} are left out, being over {limit:,} tokens ({why}).", file=sys.stderr)
    return prompts


def _key(settings: ModelSettings, prompts: list[Asked], options: Options, dtype: torch.dtype) -> str:
    """Return a hash of all that decides the replies."""
    how = [asdict(options), dtype, settings.quantize, plain_value(without_secrets(settings.given_kwargs))]
    digest = xxhash.xxh3_128(hash_of([fingerprint(settings.policy, settings.model_kwargs), how]).encode())
    for asked in prompts:
        digest.update(json.dumps([asked.row, asked.prompt.ids.tolist(), asked.number]).encode())
    return digest.hexdigest()


def _summary(answers: Iterable[Answered], options: Options) -> list[str]:
    cuts, scores = zip(*((each.cut, each.row.get("scores")) for each in answers), strict=True)
    lines = ["There is no --judge, so the rows have no scores. Add them before training."]
    if scores[0]:
        differ = sum(min(row) < max(row) for row in scores)
        lines = [f"The mean score is {np.mean(scores):.3g}. The scores differ within {differ:,} of the rows."]
    if sum(cuts):
        share = sum(cuts) / (len(cuts) * options.n)
        lines.append(f"{share:.0%} of the replies were cut at --max_new_tokens. Training takes them as finished.")
    return lines
