"""The `sample` command: a model's own replies, judged, as rows to train on."""

import glob
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import xxhash
from jsonargparse import Namespace

from lit_align._core.batch import BatchSpec
from lit_align._core.disk import replacing
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._core.output import new_output
from lit_align._core.plain_values import plain_value
from lit_align._core.ranks import from_first_rank, gather_ranks, is_first_rank, launcher_plugins
from lit_align._core.secrets import without_secrets
from lit_align._data.prepare import uses_template
from lit_align._data.prompts import encode_prompts, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._generation import label_judge
from lit_align._generation.journal import Journal
from lit_align._generation.judge import Judge, JudgeSettings
from lit_align._generation.sampling import prompt_room
from lit_align._generation.scored_rows import Answered, Asked, Options, answer, answer_by_server, connect, scored_by
from lit_align._models.fingerprint import fingerprint
from lit_align._models.inference import load_for_inference
from lit_align._models.load import for_base
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings

CHUNK_REPLIES = 128  # a device's work between two saves


def sample(
    given: Namespace,
    settings: ModelSettings | None,
    spec: BatchSpec | None,
    data: DataSettings,
    devices: dict[str, Any],
) -> None:
    """Write the scored rows that the command's flags, `given`, ask for. With a server, the model may be unknown."""
    options = Options(given.n, given.max_new_tokens, given.temperature, given.top_p, int(given.seed_everything or 0))
    judging = JudgeSettings.of(given)
    by_labels = given.judge == label_judge.NAME
    if by_labels and given.server:
        raise UserError("A rater reads the tokens of a reply, and a server gives only text. Leave --server out.")
    if bool(given.server) != bool(given.server_model):
        raise UserError("--server, an address such as http://HOST/v1, and --server_model, a name there, go together.")
    if data.train is None:
        raise UserError("There are no prompts to answer. Give data.train.")
    dtype = Placement(precision=devices["precision"]).compute_dtype
    placing = {name: value for name, value in devices.items() if name != "precision"}
    if given.server:
        placing["devices"] = 1
    with new_output(given.output, folder=False) if is_first_rank() else nullcontext(Path(given.output)) as output:
        prompts = _prompts_as_text(spec, data) if given.server else _prompts_as_tokens(spec, data, options)
        fabric = L.Fabric(**placing, plugins=[*launcher_plugins()])
        fabric.launch()
        judge = Judge(judging, fabric.device) if judging and not by_labels else None
        rater = None
        if given.server:
            journal = _journal(output, [without_secrets(given.server), given.server_model], prompts, options)
            answering = partial(answer_by_server, connect(given.server, given.server_model, journal))
        else:
            assert settings is not None and spec is not None
            journal = _journal(output, _model_identity(settings, dtype) if is_first_rank() else [], prompts, options)
            load = partial(_load, settings, spec, fabric, dtype)
            if by_labels and fabric.is_global_zero:
                rater = label_judge.LabelJudge(partial(load, given.model.reference), spec, data, options)
            answering = partial(answer, load(None), spec.tokenizer, given.batch_tokens)
        columns = _answers(journal, fabric, answering, judge, prompts, options)
        del answering  # which holds the policy, and the rater's model needs its room
        if fabric.is_global_zero:
            columns = rater.scored(prompts, columns) if rater else columns
            summary = _summary(columns, options, judging)
            count = _write(output, prompts, columns)
        gather_ranks(None, fabric.world_size)
    if fabric.is_global_zero:
        for path in output.parent.glob(f".{glob.escape(output.name)}.{'?' * 32}.journal"):  # of all attempts
            path.unlink()
        print(f"Wrote {count:,} rows of {options.n} replies to {visible(output)}", *summary, sep="\n")


def _load(settings: ModelSettings, spec: BatchSpec, fabric: L.Fabric, dtype: torch.dtype, other: str | None) -> Any:
    """Return the policy, or an `other` model that is loaded like it."""
    kwargs = settings.model_kwargs if other in (None, settings.policy) else for_base(settings.model_kwargs)
    loading = (fabric.device, dtype, settings.quantize, kwargs)
    return load_for_inference(other or settings.policy, spec.tokenizer, *loading, may_spread=fabric.world_size == 1)


def _answers(
    journal: Journal,
    fabric: L.Fabric,
    answering: Callable[[list[Asked], Options], list[Answered]],
    judge: Judge | None,
    prompts: list[Asked],
    options: Options,
) -> list[dict[str, Any]]:
    """Return each prompt's replies and scores, on the first rank. The journal gets each chunk as it is finished."""
    size = max(1, CHUNK_REPLIES // options.n)  # the same on any number of devices, and so is a batch's rounding
    chunks = {str(at): prompts[at : at + size] for at in range(0, len(prompts), size)}
    done = {key: [Answered(*each) for each in journal.known[key]] for key in chunks if key in journal.known}
    for key, answers in list(done.items()):  # what failed in an earlier job is asked for again
        if any(len(each.columns["completions"]) < options.n for each in answers):
            del done[key]
        elif any(None in each.columns.get("scores", ()) for each in answers):
            done[key] = [each._replace(judge="") for each in answers]
    todo = from_first_rank([key for key in chunks if key not in done], fabric.world_size)
    for start in range(0, len(todo), fabric.world_size):
        keys = todo[start : start + fabric.world_size]
        fabric.print(f"Sampling: {len(done) * size:,} of {len(prompts):,} prompts are done", flush=True)
        mine = chunks[keys[fabric.global_rank]] if fabric.global_rank < len(keys) else []
        answered = scored_by(judge, mine, answering(mine, options)) if mine else []
        for key, answers in zip(keys, gather_ranks(answered, fabric.world_size), strict=False):
            if fabric.is_global_zero:
                journal.add(key, answers)
                done[key] = answers
    if not fabric.is_global_zero:
        return []
    return [each.columns for key in chunks for each in scored_by(judge, chunks[key], done[key])]


def _write(output: Path, prompts: list[Asked], columns: list[dict[str, Any]]) -> int:
    """Write the rows that have a reply, and return their count."""
    answered = [(asked.source, own) for asked, own in zip(prompts, columns, strict=True) if own["completions"]]
    with replacing(output) as staged, staged.open("w", encoding="utf-8") as file:
        for source, own in answered:
            print(json.dumps(source.own_columns() | source.columns() | own, ensure_ascii=False, default=str), file=file)
    return len(answered)


def _prompts_as_text(spec: BatchSpec | None, settings: DataSettings) -> list[Asked]:
    """Return the prompts for a server, which is taken to have a chat template unless the model is known to lack one."""
    chat = uses_template(settings, spec.tokenizer) if spec else settings.chat_format != "plain"
    sources = read_prompts(settings, chat=chat, takes_images=spec is None or bool(spec.vision))
    if not sources:
        raise UserError("data.train holds no prompt.")
    return [Asked(each, None, number, plain=not (chat or each.example.is_chat)) for number, each in enumerate(sources)]


def _prompts_as_tokens(spec: BatchSpec | None, settings: DataSettings, options: Options) -> list[Asked]:
    """Return the prompts in the tokens that `fit` gives them."""
    assert spec is not None
    limit = settings.token_limit(None)
    if spec.max_positions:
        limit = min(limit, prompt_room(spec.max_positions, options.max_new_tokens))
    read = _prompts_as_text(spec, settings)
    encoded = encode_prompts([asked.source.example for asked in read], spec, settings, limit)
    prompts = [asked._replace(prompt=prompt) for asked, prompt in zip(read, encoded, strict=True) if prompt is not None]
    why = "data.max_length" if limit == settings.max_length else "the model's positions, less --max_new_tokens"
    if not prompts:
        raise UserError(f"data.train holds no prompt of under {limit:,} tokens ({why}).")
    if len(prompts) < len(read) and is_first_rank():
        left_out = f"{len(read) - len(prompts):,} of {len(read):,} prompts"
        print(f"Warning: {left_out} are left out, being over {limit:,} tokens ({why}).", file=sys.stderr)
    return prompts


def _model_identity(settings: ModelSettings, dtype: torch.dtype) -> list[Any]:
    loading = [dtype, settings.quantize, plain_value(without_secrets(settings.given_kwargs))]
    return [fingerprint(settings.policy, settings.model_kwargs), *loading]


def _journal(output: Path, model: list[Any], prompts: list[Asked], options: Options) -> Journal:
    """Return the output's hidden journal. Its name is a hash of all that decides the replies, or that a judge reads."""
    digest = xxhash.xxh3_128(hash_of([model, asdict(options)]).encode())
    for asked in prompts:
        digest.update(json.dumps([asked.source, asked.number, asked.plain], default=str).encode())
        digest.update(b"" if asked.prompt is None else asked.prompt.key)
    return Journal(output.with_name(f".{output.name}.{digest.hexdigest()}.journal"))


def _summary(columns: list[dict[str, Any]], options: Options, judge: JudgeSettings | None) -> list[str]:
    """Return the lines that end the command. A result with no reply or no score is refused."""
    ended = [each for own in columns for each in own["ended"]]
    if not ended:
        raise UserError(
            "The server gave no reply. Check --server and --server_model, and that a prompt and --max_new_tokens fit "
            "into its context."
        )
    lines = ["There is no --judge, so the rows have no scores. Add them before training."]
    if judge:
        by_row = [[score for score in own["scores"] if score is not None] for own in columns]
        scores = [score for row in by_row for score in row]
        if not scores:
            raise UserError(f"The judge {judge.name!r} gave no reply a score. Mend it, and repeat the command.")
        differ = sum(len(set(row)) > 1 for row in by_row)
        lines = [f"The mean score is {np.mean(scores):.3g}. The scores differ within {differ:,} of the rows."]
        if len(scores) < len(ended):
            lines.append(f"The judge gave {len(ended) - len(scores):,} of the replies no score. Training skips them.")
    if missing := len(columns) * options.n - len(ended):
        lines.append(f"The server refused or garbled {missing:,} of the replies, which are left out.")
    if unanswered := sum(not own["completions"] for own in columns):
        lines.append(f"{unanswered:,} of the prompts got no reply, as when one is too long for the server.")
    if not all(ended):
        lines.append(
            f"{1 - np.mean(ended):.0%} of the replies were cut at --max_new_tokens, and train with no end token."
        )
    return lines
