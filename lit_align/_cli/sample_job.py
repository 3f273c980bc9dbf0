"""The `sample` command: a model's own replies, judged, as rows to train on."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import xxhash

from lit_align._cli.job import Job
from lit_align._cli.outputs import require_new
from lit_align._cli.trainer import choose_precision
from lit_align._data.prepare import read_prompts, uses_template
from lit_align._data.read.example import BadRow, Dropped
from lit_align._data.tokens.encoder import Encoder
from lit_align._errors import UserError
from lit_align._generation.journal import Journal
from lit_align._generation.judge import Judge
from lit_align._generation.sampling import prompt_room
from lit_align._generation.scored_rows import Answered, Asked, Options, answer
from lit_align._models import vocabulary
from lit_align._models.identity import fingerprint
from lit_align._models.load import load_model
from lit_align._models.placement import Placement
from lit_align._report.memory import loading_options
from lit_align._settings import plain
from lit_align._util import gather_ranks, is_first_rank


def sample(job: Job) -> None:
    given, settings = job.options, job.module.models.settings
    options = Options(given.n, given.max_new_tokens, given.temperature, given.top_p, int(given.seed_everything or 0))
    if given.judge_label and not given.judge:
        raise UserError("--judge_label is set, and --judge is not. Name the judge.")
    require_new(given.output, folder=False)
    prompts = _prompts(job, options)
    config = {name: given.trainer[name] for name in ("accelerator", "devices", "num_nodes", "precision")}
    choose_precision(config)
    dtype = Placement(precision=str(config.pop("precision"))).compute_dtype
    fabric = L.Fabric(**config)
    fabric.launch()
    device, ranks = fabric.device, fabric.world_size
    judge = Judge(given.judge, given.judge_label, device) if given.judge else None
    loading: dict[str, Any] = {"dtype": dtype, "quantize": settings.quantize} | settings.model_kwargs
    model = load_model(settings.policy, **loading_options(device, dtype) | loading).eval()
    vocabulary.grow(model, job.module.tokenizer)

    chunks = [prompts[at : at + options.chunk_size] for at in range(0, len(prompts), options.chunk_size)]
    journal = Journal(Path(given.output), _key(job, prompts, options, loading) if fabric.is_global_zero else "")
    try:
        done = fabric.broadcast(journal.open() if fabric.is_global_zero else 0)
        for start in range(done, len(chunks), ranks):
            fabric.print(f"Sampling: {start * options.chunk_size:,} of {len(prompts):,} prompts are done", flush=True)
            mine, budget = start + fabric.global_rank, given.batch_tokens
            rows = answer(model, job.module.tokenizer, judge, chunks[mine], options, budget) if chunks[mine:] else []
            for chunk in gather_ranks(rows, ranks):
                if chunk and fabric.is_global_zero:
                    journal.add(chunk)
        if fabric.is_global_zero:
            summary = _summary(journal, options)
            journal.finish()
            print(f"Wrote {len(prompts):,} rows of {options.n} replies to {given.output}", *summary, sep="\n")
    finally:
        journal.close()
    fabric.barrier()


def _prompts(job: Job, options: Options) -> list[Asked]:
    """In the tokens that `fit` gives them, so that the replies are those of the model that then trains on them."""
    spec, settings = job.module.batch_spec, job.data.settings
    if settings.train is None:
        raise UserError("There are no prompts to answer. Give data.train.")
    limit, chat = settings.token_limit(None), uses_template(settings, spec.tokenizer)
    if spec.max_positions:
        limit = min(limit, prompt_room(spec.max_positions, options.max_new_tokens))
    # Without data.max_length no turn is removed: a prompt is tokenized whole, and left out below if it is too long.
    room = limit if settings.max_length else sys.maxsize
    formatted = settings.chat_format == "plain"
    encoder = Encoder(spec.tokenizer, room, settings.day, spec.chat_template_kwargs, formatted=formatted)
    examples, prompts = read_prompts(settings, spec.tokenizer), []
    for number, example in enumerate(examples):
        try:
            asked = encoder.as_chat(example) if chat else example
            stand_in = [{"role": "assistant", "content": "x"}] if asked.is_chat else ""
            fitted = encoder.fit(asked._replace(completions=(stand_in,)))
        except BadRow as error:
            raise UserError(f"Cannot answer prompt {number + 1} of data.train: {error}.") from error
        if not isinstance(fitted, Dropped) and len(fitted.tokens.prompt) < limit:
            extras = {"tools": example.tools, "chat_template_kwargs": example.template_kwargs}
            row = {"prompt": example.prompt} | {name: value for name, value in extras.items() if value}
            prompts.append(Asked(row, np.array(fitted.tokens.prompt), number, plain=not asked.is_chat))
    why = "data.max_length" if limit == settings.max_length else "the model's positions, less --max_new_tokens"
    if not prompts:
        raise UserError(f"data.train holds no prompt of under {limit:,} tokens ({why}).")
    if len(prompts) < len(examples) and is_first_rank():
        left_out = f"{len(examples) - len(prompts):,} of {len(examples):,} prompts"
        print(f"Warning: {left_out} are left out, being over {limit:,} tokens ({why}).", file=sys.stderr)
    return prompts


def _key(job: Job, prompts: list[Asked], options: Options, loading: dict[str, Any]) -> str:
    """A hash of all that decides the output."""
    settings = job.module.models.settings
    how = [asdict(options), job.options.judge, job.options.judge_label, plain(loading)]
    digest = xxhash.xxh3_128(json.dumps([fingerprint(settings.policy, settings.model_kwargs), how]).encode())
    for asked in prompts:
        digest.update(json.dumps([asked.row, asked.ids.tolist(), asked.number]).encode())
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
