"""What each command does."""

import json
import re
import shlex
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from lit_align import _api
from lit_align._cli import ckpt_path, mistakes, training
from lit_align._cli.flags import SAMPLING
from lit_align._cli.gate import exit_unless_met
from lit_align._cli.job import Job
from lit_align._cli.parser import ON_THE_SERVER, parse, parse_flags
from lit_align._core import cache, secrets
from lit_align._core.disk import cache_folder
from lit_align._core.errors import UserError, visible
from lit_align._core.output import new_output
from lit_align._core.ranks import is_first_rank
from lit_align._data.inspection import dump, trusted_signals
from lit_align._export import output_folder
from lit_align._export.export import carry_verdict, export_checkpoint
from lit_align._generation.sample import sample
from lit_align._lightning.run_folder import new_folder
from lit_align._sweep.rounds import rounds
from lit_align._sweep.sweep import sweep

_DAY = 86_400


def run(arguments: list[str]) -> None:
    """Run the command that the arguments name."""
    mistakes.require_command(arguments)
    command, *rest = arguments
    if command in _ON_FLAGS:
        _ON_FLAGS[command](parse_flags(command, rest))
    else:
        _ON_A_JOB[command](Job(command, rest))


def _inspect(job: Job) -> None:
    options = job.options
    accumulation = options.trainer.accumulate_grad_batches
    inspection = _api.inspect(job.module, job.data, devices=job.world_size(), accumulation=accumulation)
    if options.dump is not None:
        dump(job.data.splits, options.dump)
    print(json.dumps(inspection, indent=2) if options.json else inspection)
    if options.dump is not None and not options.json:
        print(f"Wrote the {len(job.data.splits['train']):,} training rows to {visible(options.dump)}")
    if "train" in job.data.splits and not options.json:
        print(f"\nNext:\n  {visible(_fit_command(job))}")


def _fit_command(job: Job) -> str:
    """Return the command that trains on what `inspect` has shown, with the signals that the thumbs bear out."""
    own = ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--dump")
    words, setting = [], ""
    for word in own.parse_known_args(job.arguments)[1]:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        setting = flag or setting
        is_secret = any(map(secrets.is_secret, [setting, *re.findall(r"(\w+)['\"]?:(?!//)", value)]))
        words.append(flag + equals + ("SECRET" if value and is_secret else secrets.without_secrets(value)))
    signals = trusted_signals(job.data.splits["train"].read_report["turns"])
    if signals and not job.data.settings.signals:
        words += ["--data.signals", f"[{', '.join(signals)}]"]
    return shlex.join(["lit-align", "fit", *words])


def _evaluate(job: Job) -> None:
    training.evaluate(job, [], verbose=job.options.verbose)


def _predict(job: Job) -> None:
    output = job.options.output
    with new_output(output, folder=False) if output and is_first_rank() else nullcontext(output) as path:
        training.evaluate(job, [training.WritePredictions(path)], return_predictions=False)


def _export(job: Job) -> None:
    options = job.options
    if not (options.ckpt_path or options.merge or options.dtype):
        raise UserError("Name what to export: --ckpt_path PATH, `last` or `best`, or --model.policy ADAPTER --merge.")
    checkpoint = ckpt_path.resolve(options.ckpt_path, job.logs_root, options.weights_only, required=True)
    settings = job.module.run_state().settings
    claim = new_output(options.output, folder=True, may_hold=lambda names: output_folder.MANIFEST in names)
    with claim as folder, output_folder.unless_exported(folder) as target:
        kind = export_checkpoint(
            settings, checkpoint, target, merge=options.merge, dtype=options.dtype, weights_only=options.weights_only
        )
        if checkpoint:
            carry_verdict(checkpoint, target, options.weights_only)
    if target == folder:
        print(f"Wrote the {kind} to {visible(folder)}")
    else:
        print(f"{visible(folder)} holds this {kind} already.")


def _compare(job: Job) -> None:
    model, devices = job.options.model, job.devices()
    if model.reference is None:
        raise UserError("compare needs two models: --model.reference BEFORE --model.policy AFTER.")
    on_gpu = devices["accelerator"] != "cpu" and torch.cuda.is_available()
    device = torch.device("cpu")
    if on_gpu:  # the first of those that trainer.devices names
        named = None if devices["devices"] == "auto" else CUDAAccelerator.parse_devices(devices["devices"])
        device = torch.device("cuda", named[0] if named else 0)
    comparison = _api.Comparison(job.module, job.report, device, devices["precision"])
    output = job.options.output or new_folder(job.logs_root)
    result = comparison.run(str(model.reference), str(model.policy), job.data.settings, output)
    exit_unless_met(result, job.report.require)


def _sample(job: Job) -> None:
    knows_model = job.options.model.policy != ON_THE_SERVER
    settings, spec = (job.module.run_state().settings, job.module.batch_spec) if knows_model else (None, None)
    sample(job.options, settings, spec, job.data.settings, job.devices())


def _rounds(flags: Namespace) -> None:
    sampling = {name: getattr(flags, name) for name in SAMPLING}
    job = Job("fit", flags.settings)
    verdict = rounds(flags, sampling, job.options, job.data.settings, job.module.batch_spec)
    exit_unless_met({"verdict": verdict}, job.report.require)


def _sweep(flags: Namespace) -> None:
    verdict, require = sweep(flags, partial(parse, "fit"))
    exit_unless_met({"verdict": verdict}, require)


def _cache(flags: Namespace) -> None:
    if flags.prune is not None and not flags.prune >= 0:
        raise UserError(f"--prune takes a number of days, 0 or more, not {flags.prune:g}.")
    cache.remove_leftovers()
    for kind, title in cache.KINDS.items():
        found = cache.entries(kind)
        print(f"{title}: {_total(found)} in {visible(cache_folder(kind))}")
        if flags.prune is None:
            for entry in found:
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
                print(f"  {entry.size / 1e6:>10,.1f} MB  last used {used}  {visible(entry.source or entry.name)}")
        else:
            old = [entry for entry in found if entry.used <= time.time() - flags.prune * _DAY]
            print(f"  removed {_total([entry for entry in old if entry.remove()])}")


def _total(found: list[cache.Entry]) -> str:
    return f"{len(found):,} {'entry' if len(found) == 1 else 'entries'}, {sum(e.size for e in found) / 1e6:,.1f} MB"


_ON_A_JOB: dict[str, Callable[[Job], None]] = {
    "fit": training.fit,
    "inspect": _inspect,
    "validate": _evaluate,
    "test": _evaluate,
    "predict": _predict,
    "export": _export,
    "compare": _compare,
    "sample": _sample,
}
_ON_FLAGS: dict[str, Callable[[Namespace], None]] = {"rounds": _rounds, "sweep": _sweep, "cache": _cache}
