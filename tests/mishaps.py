"""Callbacks that make things go wrong at a chosen step, or look inside a run."""

import json
import os
import resource
import signal
import time
from pathlib import Path
from unittest.mock import patch

import lightning as L
import torch

from lit_align import PreferenceDataModule
from lit_align._reference.frozen_model import FrozenModel
from tests.ranks import run


class At(L.Callback):
    def __init__(self, step: int, ranks: list[int]):
        self.step, self.ranks = step, ranks

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step and trainer.global_rank in self.ranks:
            self.ranks = []
            self.strike(trainer, module)


class Terminate(At):
    def strike(self, trainer, module):
        os.kill(os.getpid(), signal.SIGTERM)


class TerminateInValidation(Terminate):
    def on_train_batch_start(self, *_):
        pass

    def on_validation_start(self, trainer, module):
        if trainer.global_step >= self.step and trainer.global_rank in self.ranks:
            self.strike(trainer, module)


class Interrupt(At):
    def strike(self, trainer, module):
        os.kill(os.getpid(), signal.SIGINT)


class PressCtrlC(At):
    def strike(self, trainer, module):
        os.killpg(0, signal.SIGINT)  # as a terminal does: to the whole group


class Die(At):
    def strike(self, trainer, module):
        os.kill(os.getpid(), signal.SIGKILL)


class Raise(At):
    def strike(self, trainer, module):
        raise RuntimeError("this rank is out of luck")


class DieWhileSaving(At):
    """The next checkpoint is cut off halfway through a file."""

    def strike(self, trainer, module):
        def die(source, target, *args, **kwargs):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(target).write_bytes(b"PK\x03\x04 half a file")
            os.killpg(0, signal.SIGKILL)

        torch.save = lambda value, target, *args, save=torch.save, **kwargs: (
            die(value, target) if isinstance(target, str) else save(value, target, *args, **kwargs)
        )
        trainer.strategy.checkpoint_io.save_checkpoint = die


class FillDisk(At):
    """No file can grow past 20 kB, which a checkpoint does and the logs do not."""

    def strike(self, trainer, module):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

    def on_exception(self, *_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


class SpoilLoss(At):
    def spoil(self, tensor):
        return tensor * torch.nan

    def strike(self, trainer, module):
        def hook(_, inputs, output):
            if torch.is_grad_enabled():
                handle.remove()
                return self.spoil(output)

        handle = module.policy.model.norm.register_forward_hook(hook)

    def on_exception(self, trainer, module, exception):
        module.save_pretrained(Path(trainer.default_root_dir) / "at_the_stop")


class SpoilGradient(SpoilLoss):
    def spoil(self, tensor):
        tensor.register_hook(lambda grad: grad * torch.inf)


class Census(L.Callback):
    """What each rank holds at the end, and how many replies its reference scored."""

    def setup(self, trainer, module, stage):
        self.scored, logps = 0, FrozenModel.logps

        def counted(reference, scorer, requests):
            self.scored += len(requests)
            return logps(reference, scorer, requests)

        self.counting = patch.object(FrozenModel, "logps", counted)
        self.counting.start()

    def on_train_end(self, trainer, module):
        self.counting.stop()

        def held(model):
            shards = (getattr(p, "ds_tensor", p) for p in model.parameters()) if model else ()
            return sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in shards)

        moments = [state["exp_avg"] for state in trainer.optimizers[0].state.values() if "exp_avg" in state]
        facts = {
            "policy": held(module.policy),
            "reference": held(module.reference),
            "optimizer": sum((m.to_local() if hasattr(m, "to_local") else m).numel() for m in moments),
            "scored": self.scored,
            "kept whole": sum(getattr(p, "ds_persist", False) for p in module.parameters()),
            "rotary": str(next(b.dtype for name, b in module.policy.named_buffers() if "inv_freq" in name)),
        }
        Path(trainer.default_root_dir, f"census{trainer.global_rank}.json").write_text(json.dumps(facts))


def census(run, rank=0):
    assert run.error is None, run.error
    return json.loads((run.root / f"census{rank}.json").read_text())


def run_while_the_log_grows(root, options, more):
    """Run a job whose log gets `more` rows after the first rank has read it, and before any other rank does."""
    log, rank = Path(options["data.train"]), int(os.environ["LOCAL_RANK"])
    grown = log.with_suffix(".grown")
    prepare = PreferenceDataModule.prepare_splits

    def prepare_and_grow(self, *arguments):
        prepare(self, *arguments)
        if not grown.exists():
            log.write_text(log.read_text() + "".join(json.dumps(row) + "\n" for row in more))
            grown.touch()

    deadline = time.monotonic() + 10  # the first rank may be refused before it has read anything
    while rank and not grown.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    with patch.object(PreferenceDataModule, "prepare_splits", prepare_and_grow):
        return run(root, options)
