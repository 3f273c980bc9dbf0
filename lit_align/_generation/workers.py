"""Shares one process's generation with the machine's other devices.

Each gets a process of its own: the host's Python sets the pace of decoding, so threads would not help.
A worker gets whole batches, so the replies are the same on any number of devices.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lit_align._core.batch import Prompt
from lit_align._core.ranks import end_with_process
from lit_align._generation import sampling
from lit_align._generation.sampling import Randomness, Reply

Loader = Callable[[], Any]  # it can be pickled, and returns a copy of the model on another device
LEAST_STEPS = 1000  # forward calls for each device. Fewer take less time than a worker needs to start


def generate(
    model: Any,
    loaders: Sequence[Loader],
    tokenizer: Any,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    randomness: Randomness | None,
) -> list[Reply]:
    """Return what `sampling.generate` does. This process takes over the share of a worker that fails."""
    batches = list(sampling.batches(model, prompts, max_new_tokens))
    count = max(1, min(1 + len(loaders), len(batches), len(batches) * max_new_tokens // LEAST_STEPS))
    own, *shares = (batches[at::count] for at in range(count))
    work = (tokenizer, prompts, max_new_tokens, randomness)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        started = []
        for number, (load, share) in enumerate(zip(loaders, shares, strict=False)):
            file = Path(folder, str(number))
            file.write_bytes(pickle.dumps((load, share, *work)))
            worker = stack.enter_context(subprocess.Popen([sys.executable, "-m", __name__, file]))
            stack.callback(worker.kill)
            started.append((worker, file, share))
        replies = _answer(model, own, *work)
        for worker, file, share in started:
            replies |= _answer(model, share, *work) if worker.wait() else pickle.loads(file.read_bytes())
    return [replies[number] for number in range(len(prompts))]


def _answer(
    model: Any,
    batches: list[list[int]],
    tokenizer: Any,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    randomness: Randomness | None,
) -> dict[int, Reply]:
    replies: dict[int, Reply] = {}
    for batch in batches:
        own = randomness and randomness._replace(seeds=[randomness.seeds[number] for number in batch])
        written = sampling.generate(model, tokenizer, [prompts[number] for number in batch], max_new_tokens, own)
        replies.update(zip(batch, written, strict=True))
    return replies


if __name__ == "__main__":
    end_with_process(os.getppid())
    loader, *arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(_answer(loader(), *arguments)))
