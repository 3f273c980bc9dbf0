"""Short runs in this process, under a stock Trainer."""

import lightning as L
import numpy as np
import torch

from lit_align import PreferenceDataModule
from lit_align._core.batch import Completion

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(**options):
    return L.Trainer(**{"accelerator": "cpu", "devices": 1} | QUIET | options)


class History(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.steps = []

    def log_metrics(self, metrics, step=None):
        if "train/loss" in metrics:
            self.steps.append({name.removeprefix("train/"): value for name, value in metrics.items()})


def fit(module, rows, data=None, ckpt_path=None, **options):
    """What each optimizer step logged."""
    history = History()
    datamodule = PreferenceDataModule(rows, **{"val_fraction": 0} | (data or {}))
    trainer(logger=history, log_every_n_steps=1, **options).fit(module, datamodule, ckpt_path=ckpt_path)
    return history.steps


@torch.no_grad()
def logp(model, prompt, completion):
    """The plainest way there is."""
    logps = (
        model(torch.tensor([[*getattr(prompt, "ids", prompt), *completion.ids]]))
        .logits[0, len(prompt) - 1 : -1]
        .log_softmax(-1)
    )
    return logps[range(len(logps)), completion.ids.tolist()][completion.scored].sum().item()


def ids_logp(model, prompt, reply):
    return logp(model, prompt, Completion(np.array(reply), np.ones(len(reply), bool)))
