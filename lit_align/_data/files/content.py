"""What a file held at one moment. A log may grow, or be rotated, while we read it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO, NamedTuple

from lit_align._core.disk import cache_folder, lock, prepare_to_write
from lit_align._core.errors import UserError

_BLOCK = 1 << 22


class Content(NamedTuple):
    """The first bytes of a file."""

    size: int
    digest: str


def content_of(path: Path, size: int | None = None, copy_to: IO[bytes] | None = None) -> Content:
    """Return the file's first `size` bytes, or all that it holds now."""
    digest, done = sha256(), 0
    try:
        size = path.stat().st_size if size is None else size
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    with file:
        while block := file.read(min(_BLOCK, size - done)):
            digest.update(block)
            done += len(block)
            if copy_to:
                copy_to.write(block)
    return Content(done, digest.hexdigest())


@contextmanager
def copies(contents: Mapping[Path, Content]) -> Iterator[dict[Path, Path]]:
    """Yield a private copy of each file as it was, under its own name. What was appended since is left out."""
    prepare_to_write("data")
    # Once the lock is released, another job may take the folder for a leftover, and remove it at the same time.
    temporary = tempfile.TemporaryDirectory(prefix=".copy-", dir=cache_folder("data"), ignore_cleanup_errors=True)
    with temporary as folder, lock(Path(folder, ".lock")):
        made = {}
        for number, (path, content) in enumerate(contents.items()):
            made[path] = Path(folder, str(number), path.name)
            made[path].parent.mkdir()
            with made[path].open("wb") as copy:
                if content_of(path, content.size, copy) != content:
                    raise UserError(f"{path} was rewritten while this job was reading it. Start the job again.")
        yield made
