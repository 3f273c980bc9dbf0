"""Watch what the model says while it trains."""

import json
import textwrap
from operator import itemgetter
from typing import Any

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lit_align._core import disk
from lit_align._core.batch import Batch, Prompt
from lit_align._core.errors import UserError
from lit_align._core.ranks import gather_ranks
from lit_align._generation.chat import generate_in_place
from lit_align._lightning.run_folder import run_folder
from lit_align.callbacks._common import alignment_module


class LogReplies(L.Callback):
    """A callback that, at each validation, logs the model's greedy replies to the first few validation prompts.

    They go to `replies.jsonl` in the run folder, and to TensorBoard and Weights & Biases where those are loggers.

    Args:
        prompts: How many prompts to answer.
        max_new_tokens: The longest reply to generate.
    """

    def __init__(self, *, prompts: int = 4, max_new_tokens: int = 64) -> None:
        if min(prompts, max_new_tokens) < 1:
            raise UserError(f"LogReplies needs prompts and max_new_tokens of 1 or more: {prompts}, {max_new_tokens}.")
        self.prompts, self.max_new_tokens = prompts, max_new_tokens
        self._seen: dict[bytes, tuple[tuple[int, int], Prompt]] = {}

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._path = run_folder(trainer) / "replies.jsonl"  # here, while all ranks are together
        self._seen = {}

    def on_validation_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(batch, Batch):
            loader = kwargs.get("dataloader_idx", args[1] if len(args) > 1 else 0)
            for at, row in enumerate(batch.rows):
                place = (loader, batch.index[at] if batch.index else len(self._seen))
                if len(self._seen) < self.prompts:
                    self._seen.setdefault(row.prompt.key, (place, row.prompt))

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        seen = [each for rank in gather_ranks(list(self._seen.values()), trainer.world_size) for each in rank]
        in_order = {prompt.key: prompt for _, prompt in sorted(seen, key=itemgetter(0))}
        prompts = list(in_order.values())[: self.prompts]
        module = alignment_module(pl_module)
        placement, tokenizer = module.run_state().placement, module.tokenizer
        if trainer.sanity_checking or not prompts or not (placement.sharded or trainer.is_global_zero):
            return
        with trainer.precision_plugin.forward_context():
            replies = generate_in_place(module.policy, placement, tokenizer, prompts, self.max_new_tokens)
        if trainer.is_global_zero:
            step = trainer.global_step
            rows = [
                {"step": step, "prompt": tokenizer.decode(prompt.tokens), "reply": reply.text, "stopped": reply.stopped}
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
            self._write(rows, step)
            for logger in trainer.loggers:
                _log(logger, rows, step)

    def _write(self, rows: list[dict[str, Any]], step: int) -> None:
        """A resumed run replaces what was written after its checkpoint."""
        earlier = map(json.loads, self._path.read_bytes().splitlines()) if self._path.is_file() else ()
        kept = [row for row in earlier if row["step"] < step]
        disk.write_text(self._path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in kept + rows))


def _log(logger: Any, rows: list[dict[str, Any]], step: int) -> None:
    if isinstance(logger, WandbLogger):
        logger.log_text("val/replies", columns=list(rows[0]), data=[list(row.values()) for row in rows], step=step)
    elif isinstance(logger, TensorBoardLogger):
        for number, row in enumerate(rows):  # TensorBoard reads Markdown, in which an indented block stays text
            text = textwrap.indent(f"{row['prompt']}\n\n{row['reply']}", "    ")
            logger.experiment.add_text(f"val/replies/{number}", text, step)
