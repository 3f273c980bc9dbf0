"""A job's peak memory on one device, and an estimate of its speed, from a training step on fake tensors.

    python -m scripts.dry_run configs/dpo_8b_lora.yaml configs/dpo_8b_full.yaml --devices 8
    python -m scripts.dry_run --table
    python -m scripts.dry_run configs/dpo_8b_lora.yaml --json

The step is the real one: the reference, the packed scorer with the GPU's attention call and head tiles, autocast to
bf16, checkpointing, LoRA, FSDP2 and backward. Gradients and AdamW's moments are there from the start, as in a later
micro-step. It counts the bytes of live tensors, so not the CUDA context, kernels' workspaces or fragmentation.
The speed is that of one micro-step of typical pairs, as `pricing.py` prices it.
"""

import argparse
import gc
import json
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import yaml
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from lit_align._core.batch import Completion, Prompt, Request
from lit_align._models import build, checkpointing, load, sharding
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings
from lit_align._reference.frozen_model import FrozenModel
from lit_align._scoring import Scorer, head, norms
from scripts.pricing import PEAK, FusedNorm, Pricing

GB = 1e9
CPU = torch.device("cpu")
_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size")
# Known here, so that the example jobs are checked with no network. All have 8 key-value heads.
SHAPES = {
    "meta-llama/Llama-3.2-1B": ("llama", True, 16, 2048, 8192, 32, 64, 128_256),
    "Qwen/Qwen3-8B": ("qwen3", False, 36, 4096, 12288, 32, 128, 151_936),
    "meta-llama/Llama-3.3-70B-Instruct": ("llama", False, 80, 8192, 28672, 64, 128, 128_256),
}


class Job(NamedTuple):
    """What decides a job's memory. It runs in bf16-mixed with AdamW and a reference."""

    policy: str
    tokens: int = 4096  # in its largest pass
    strategy: str = "auto"
    devices: int = 1
    lora: dict[str, Any] | None = None
    gradient_checkpointing: Any = True
    cache_reference: bool = False
    typical_tokens: int = 0  # in the pass that is priced. With 0, none is

    @staticmethod
    def read(path: Path, devices: int) -> "Job":
        config = yaml.safe_load(path.read_text())
        model, data, strategy = config["model"], config["data"], config.get("trainer", {}).get("strategy", "auto")
        if strategy not in ("auto", "ddp", "fsdp2") or model.get("quantize") or not data.get("max_tokens"):
            raise SystemExit(
                f"{path}: a dry run needs data.max_tokens, and takes neither DeepSpeed nor model.quantize."
            )
        # A pair that is longer than the budget goes alone, and each of its replies may be nearly `max_length`.
        tokens = max(data["max_tokens"], 2 * data.get("max_length", 1024))
        flags = (model.get(name, False) for name in ("gradient_checkpointing", "cache_reference"))
        return Job(
            model["policy"], tokens, strategy, 1 if strategy == "auto" else devices, model.get("lora"), *flags
        )._replace(typical_tokens=data["max_tokens"])


class Result(NamedTuple):
    """A dry run's result. `state` is what stays between steps, and both it and `peak` are in GB."""

    billions: float  # of parameters
    state: float
    peak: float
    seconds: float | None = None  # these three are estimates
    kernels: int | None = None
    utilisation: float | None = None


class LiveBytes(TorchDispatchMode):
    """Counts the storage behind every fake tensor while it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self.on_host = False  # new tensors stand for copies in host memory
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back here with its local parts
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device == CPU and not self.on_host:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


def _offloading(live: LiveBytes) -> Any:
    """Stand in for the hooks that move a layer's input to the host and back."""

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        with patch.object(live, "on_host", True):
            return tensor.detach().clone()

    return torch.autograd.graph.saved_tensors_hooks(to_host, torch.clone)


@contextmanager
def _faked(job: Job) -> Iterator[LiveBytes]:
    live, resize = LiveBytes(), torch.UntypedStorage.resize_

    def resized(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP2 frees gathered weights
        resize(storage, size)
        live.count(storage)

    with ExitStack() as stack:
        if job.strategy == "fsdp2":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.testing._internal.distributed.fake_pg import FakeStore

            torch.distributed.init_process_group("fake", rank=0, world_size=job.devices, store=FakeStore())
            stack.callback(torch.distributed.destroy_process_group)
            mesh = init_device_mesh("cpu", (job.devices,))  # it needs real tensors
            stack.enter_context(patch("torch.distributed.device_mesh.init_device_mesh", lambda *_: mesh))
            stack.enter_context(patch.object(sharding, "_fill_from_rank_zero", lambda *_: None))
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resized))
        stack.enter_context(patch.dict(head.CHUNK, clear=True))
        fused = SimpleNamespace(rms_norm=lambda hidden, _, weight, eps: FusedNorm.apply(hidden, weight, eps))
        stack.enter_context(patch.object(norms, "F", fused))
        stack.enter_context(patch.object(checkpointing, "has_accelerator", lambda: True))
        stack.enter_context(patch.object(head, "_product", lambda a, b: torch.ops.aten.mm.dtype(a, b, torch.float32)))
        stack.enter_context(patch.object(head, "_factor", lambda tile, dtype: tile.to(dtype)))
        stack.enter_context(
            patch("transformers.modeling_utils.save_on_cpu", lambda **_: _offloading(live), create=True)
        )
        # peft moves its adapters and casts them back to fp32, in place, which fake parameters refuse.
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda module, *_, **__: module))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(live)


def _config(name: str) -> Any:
    if name == "openai/gpt-oss-20b":
        return AutoConfig.for_model("gpt_oss", num_hidden_layers=24, num_local_experts=32)
    if name not in SHAPES:
        return load.load_config(name)
    kind, tied, *sizes = SHAPES[name]
    return AutoConfig.for_model(
        kind, tie_word_embeddings=tied, num_key_value_heads=8, **dict(zip(_FIELDS, sizes, strict=True))
    )


def _pair(tokens: int) -> list[Request]:
    """A short prompt and two long replies, which puts the most tokens through the head."""
    size = (tokens - 16) // 2
    return [(Prompt(np.arange(16)), Completion(np.full(size, token), np.ones(size, bool))) for token in (1, 2)]


def _typical_pairs(tokens: int) -> tuple[list[Request], int, float]:
    """Return pairs that fill a pass, their tokens, and the query-key pairs that attention sees."""
    rng = np.random.default_rng(0)
    requests: list[Request] = []
    total, attended = 0, 0.0
    while True:
        asked, replies = int(rng.integers(50, 350)), rng.integers(100, 500, 2).tolist()
        if requests and total + asked + sum(replies) > tokens:
            return requests, total, attended
        prompt = Prompt(rng.integers(3, 200, asked))
        requests += [(prompt, Completion(rng.integers(3, 200, size), np.ones(size, bool))) for size in replies]
        total += asked + sum(replies)
        attended += asked**2 / 2 + sum(size * asked + size**2 / 2 for size in replies)


def _active_weights(model: Any, config: Any) -> float:
    """Return the weights that multiply each token: no embedding table, and only the chosen experts."""
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    chosen = config.num_experts_per_tok / experts if experts else 1
    total = sum(weight.numel() * (chosen if ".experts." in name else 1) for name, weight in model.named_parameters())
    return total - (0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel())


def dry_run(job: Job) -> Result:
    config, fsdp = _config(job.policy), job.strategy == "fsdp2"
    placement = Placement(precision="bf16-mixed", world_size=job.devices, fsdp=fsdp)
    scorer, requests = Scorer(CPU, packed=True, chunked=True, varlen=True), _pair(job.tokens)

    def empty(frozen: bool) -> Any:
        return AutoModelForCausalLM.from_config(config, dtype=placement.weight_dtype(frozen_base=frozen))

    with torch.device("meta"):
        outline = empty(frozen=True)
    norms.kinds(outline.modules())  # each class is tried once, which takes real tensors
    with _faked(job) as live:
        model = empty(bool(job.lora))
        billions, active = model.num_parameters() / 1e9, _active_weights(model, config)
        settings = ModelSettings(model, lora=job.lora, gradient_checkpointing=job.gradient_checkpointing)
        policy = build.build_policy(settings, placement, holds_reference=True, trains=True)
        frozen = None if job.lora or job.cache_reference else empty(fsdp).requires_grad_(False)
        for whole in filter(None, (policy, frozen)) if fsdp else ():
            sharding.fsdp_shard(whole, CPU, torch.bfloat16)
        held = []
        for parameter in (p for p in policy.parameters() if p.requires_grad):
            parameter.grad = torch.zeros_like(parameter)
            # AdamW's two moments, and the buckets in which DDP keeps a second copy of the gradients.
            held += [torch.zeros_like(parameter) for _ in range(2 + (job.strategy == "ddp"))]
        gc.collect()
        state = live.peak = live.now

        def step(requests: list[Request]) -> None:
            with torch.autocast("cpu", torch.bfloat16):
                if not job.cache_reference:
                    FrozenModel(frozen or policy, inside_policy=frozen is None).logps(scorer, requests)
                loss = scorer.logps(policy, requests).sum()
            loss.backward()

        step(requests)
        result = Result(billions, state / GB, live.peak / GB)
        if not job.typical_tokens:
            return result
        typical, tokens, attended = _typical_pairs(job.typical_tokens)
        with Pricing(attended) as priced:
            step(typical)
    seconds = sum(priced.seconds.values())
    # The reference, forward, and backward: to the inputs, and without LoRA to the weights too.
    passes = (not job.cache_reference) + 2 + (not job.lora)
    return result._replace(
        seconds=seconds, kernels=priced.kernels, utilisation=2 * active * passes * tokens / seconds / PEAK
    )


TABLE: dict[str, dict[str, Any]] = {
    "DDP": {"strategy": "ddp", "devices": 8},
    "FSDP2": {"strategy": "fsdp2", "devices": 8},
    "LoRA": {"lora": {"r": 16}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", type=Path)
    parser.add_argument("--devices", type=int, default=8, help="for a config that names a strategy")
    parser.add_argument("--table", action="store_true", help="the rows of the table in docs/distributed.md")
    parser.add_argument("--json", action="store_true", help="print one object for each job")
    args = parser.parse_args()
    jobs = {str(path): Job.read(path, args.devices) for path in args.configs}
    if args.table:
        jobs |= {f"{row}, {name}": Job(name, **how) for row, how in TABLE.items() for name in SHAPES}
    for name, job in jobs.items():
        result = dry_run(job)
        if args.json:
            estimates = {"seconds": result.seconds, "kernels": result.kernels, "utilisation": result.utilisation}
            print(json.dumps({"peak_gb": result.peak, **estimates}), flush=True)
            continue
        print(
            f"{name}: {result.billions:.2f}B parameters, {job.tokens:,} tokens a pass, on each of {job.devices} "
            f"devices {result.state:.1f} GB of state and {result.peak:.1f} GB at the peak",
            flush=True,
        )
        if result.seconds:
            estimate = f"{result.seconds:.2f} s, {result.kernels:,} kernels, {result.utilisation:.0%} utilisation"
            print(f"  Estimated on an H100: {estimate}")


if __name__ == "__main__":
    main()
