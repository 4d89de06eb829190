"""Tuned tilings on disk, a small file for each."""

import contextlib
import fcntl
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import triton

from kbench.embeddings.gpu.tiling import Tiling
from kbench.errors import KbenchError
from kbench.files import cache_root, write_whole

_in_this_process: dict[Path, str] = {}  # for when the folder cannot be written


def path_for(description: object) -> Path:
    """The repr of `description` must hold all that the choice depends on, but for the code and its compiler."""
    identity = repr((description, triton.__version__, _source_digest()))
    return cache_root() / "gpu" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.txt"


def recall(path: Path, tilings: Sequence[Tiling]) -> Tiling | None:
    """The one of `tilings` that was remembered. A damaged file names none of them."""
    text = _in_this_process.get(path, "")
    with contextlib.suppress(OSError):
        text = path.read_text(errors="replace").strip()
    return next((tiling for tiling in tilings if str(tiling) == text), None)


def remember(path: Path, tiling: Tiling) -> None:
    try:
        write_whole(path, f"{tiling}\n".encode())
    except KbenchError:
        _in_this_process[path] = str(tiling)


@contextlib.contextmanager
def sole_tuner(path: Path) -> Iterator[None]:
    """Processes that start together then tune once, and all use one choice."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
