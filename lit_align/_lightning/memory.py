"""Memory: what to do when it runs out, how to learn that before step 1, and what a run leaves in it."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.memory import is_oom_error
from torch import Tensor, nn

from lit_align._core.batch import PreparedData, Row
from lit_align._core.patching import patched
from lit_align._lightning.models import Models
from lit_align._lightning.order import Slot
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.scoring import Scoring
from lit_align._models import sharding

_OPENING = "Out of memory. Change these settings, in this order, until the job fits:"

DEVICES = ("cuda",)  # a host swaps, or is killed by its kernel, so a rehearsal there would raise nothing


def explain(error: BaseException, models: Models, data: PreparedData | None) -> None:
    """Add the remedies to an out-of-memory error. It keeps its type, which Lightning's batch size finder looks for."""
    if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)) or out_of_memory(error):
        return
    settings, placement = models.settings, models.placement
    budget = f"lower data.max_tokens from {data.max_tokens:,}" if data and data.max_tokens else "set data.max_tokens"
    second_model = models.reference.needed and not (models.reference.caches or settings.adapted)
    remedies = {
        f"{budget}, with data.global_batch_size: the same updates in smaller passes": data is not None,
        "smaller batches, with a higher trainer.accumulate_grad_batches": data is None,
        "model.gradient_checkpointing: true": settings.gradient_checkpointing not in (True, "offload"),
        "model.cache_reference: true, which frees the reference before training": second_model and data is not None,
        "trainer.precision: bf16-mixed": placement.precision == "32-true" and placement.device.type != "cpu",
        "trainer.strategy: deepspeed_stage_3 or fsdp2, on several devices": not (
            placement.sharded or settings.quantize
        ),
        "model.lora: {r: 16, lora_alpha: 32}": not settings.adapted,
        "model.quantize: 4bit, with LoRA": not (settings.quantize or placement.sharded),
        "model.gradient_checkpointing: offload, for very long rows": (
            settings.gradient_checkpointing != "offload" and placement.device.type != "cpu"
        ),
        "data.max_length, which cuts the longest rows": data is not None,
    }
    lines = [f"  {number}. {text}" for number, text in enumerate(filter(remedies.get, remedies), 1)]
    error.add_note("\n".join([_OPENING, *lines]))


def out_of_memory(error: BaseException) -> str | None:
    """The one message for an error that `explain` has seen."""
    note = next((note for note in getattr(error, "__notes__", ()) if note.startswith(_OPENING)), None)
    return note and f"{note}\n({' '.join(str(error).split())[:300]})"


def move_buffers(module: nn.Module, device: torch.device) -> None:
    """Under ZeRO-3 nothing moves the module, so all but its parameters would stay on the host."""
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False):
            if buffer.device.type != device.type:
                with torch.inference_mode(False):
                    setattr(part, name, buffer.to(device))


class FreeAtTheEnd(L.Callback):
    """A callback that frees the models and the optimizer where they are, for a process that ends with its run.

    Lightning would move them to the host on every rank, which a large job's machine cannot hold.
    """

    slot = Slot.SET_UP

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        strategy, teardown = trainer.strategy, trainer.strategy.teardown

        def in_place() -> None:
            optimizers, strategy.optimizers = strategy.optimizers, []
            with patched(pl_module, "cpu", lambda: pl_module):
                teardown()
            strategy.optimizers = optimizers

        vars(strategy)["teardown"] = in_place

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        sharding.release(pl_module)
        optimizer: Any
        for optimizer in trainer.optimizers:
            if deepspeed.strategy_of(trainer):
                _free_all([vars(optimizer), optimizer.param_groups, optimizer.state])
            else:
                optimizer.zero_grad()
            optimizer.state.clear()
        gc.collect()
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.empty_cache()


def _free_all(held: object) -> None:
    """Free the tensors in nested containers. On a GPU their bytes go, since ZeRO keeps views of them in many places."""
    if isinstance(held, torch.Tensor):
        if held.is_cuda:
            held.untyped_storage().resize_(0)
        elif held.is_leaf:
            held.data = held.new_empty(0)
    elif is_dataclass(held):
        _free_all(vars(held))
    elif isinstance(held, dict | list | tuple):
        for item in held.values() if isinstance(held, dict) else held:
            _free_all(item)


def rehearse(trainer: L.Trainer, scoring: Scoring, rows: Sequence[Row]) -> None:
    """Run a job's largest pass before step 1, so that it runs out of memory at once or never.

    All ranks together score and differentiate `rows`, beside the memory that later steps will hold.
    The gradient is taken for the embedded tokens alone. No weight gets one, so no strategy reduces or stores anything.
    """
    policy: Any = scoring.policy
    device = trainer.strategy.root_device
    trained = [(row.prompt, row.side(side)) for side in scoring.sides if side != "partner" for row in rows]
    partners = [(row.prompt, row.side("partner")) for row in rows if "partner" in scoring.sides]
    embedded: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    ballast = torch.empty(_bytes_to_come(trainer), dtype=torch.uint8, device=device)
    with policy.get_input_embeddings().register_forward_hook(keep), trainer.precision_plugin.forward_context():
        logps = scoring.scorer.score(policy, trained, partners).main
    if embedded:
        torch.autograd.grad(logps.sum(), embedded, allow_unused=True)
    del ballast


def _bytes_to_come(trainer: L.Trainer) -> int:
    """Return the size of the optimizer state and the gradients that this device does not hold yet."""
    total = _gradient_bytes(trainer)
    for optimizer in trainer.optimizers:
        inner = getattr(optimizer, "optimizer", optimizer)  # ZeRO wraps the one that has the state
        for group in () if inner.state else inner.param_groups:
            copies = 2.0 if "betas" in group else float(bool(group.get("momentum") or group.get("alpha")))
            if "8bit" in type(inner).__name__:
                copies /= 4
            total += int(copies * _local_bytes(group["params"]))
    return total


def _gradient_bytes(trainer: L.Trainer) -> int:
    """Return the size of a step's gradients. With accumulation they lie beside a whole pass."""
    whole = _local_bytes(weight for weight in trainer.lightning_module.parameters() if weight.requires_grad)
    strategy = deepspeed.strategy_of(trainer)
    if strategy is None:
        return 0 if getattr(trainer.model, "gradient_as_bucket_view", False) else whole
    engine = strategy.deepspeed_engine
    stage = engine.zero_optimization_stage()
    if stage == 3:  # it allocates them when it starts
        return 0
    bucket = engine.zero_reduce_bucket_size() * next(engine.parameters()).element_size() if stage else 0
    return bucket + whole // (trainer.world_size if stage == 2 else 1)


def _local_bytes(weights: Iterable[Tensor]) -> int:
    """Return how much of these weights this rank holds on its device."""
    return sum(piece.nbytes for piece in map(sharding.local, weights) if piece.device.type in DEVICES)
