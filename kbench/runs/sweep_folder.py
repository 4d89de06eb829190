"""A sweep's folder: a result file for each finished run, which is all that resuming needs."""

import contextlib
import fcntl
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbench.errors import BadInputError
from kbench.files import check_writable, write_whole
from kbench.git import resolve_commit
from kbench.results.files import read_results, write_results
from kbench.results.result import Result
from kbench.runs.sweep_file import Job

_UNFINISHED = ".unfinished"  # holds the commit that the sweep began at


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, job: Job, count_failed: bool = True) -> bool:
        try:
            return not any(result.error for result in self.read(job)) or count_failed
        except BadInputError:
            return False

    def read(self, job: Job) -> list[Result]:
        return read_results(self.path / f"{job.id}.json")

    def write(self, job: Job, results: Sequence[Result]) -> None:
        write_results(self.path / f"{job.id}.json", results)

    def mark_finished(self) -> None:
        (self.path / _UNFINISHED).unlink(missing_ok=True)


@contextlib.contextmanager
def open_folder(file: Path, chosen: Path | None) -> Iterator[SweepFolder]:
    """Unless one is `chosen`, a finished sweep or one of another commit is never taken for this one."""
    commit = resolve_commit("HEAD") or ""
    path = chosen or _default_folder(Path("sweeps", file.stem), commit)
    check_writable(path / _UNFINISHED, "--output")
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInputError(f"another sweep is running in {path}, and two would disturb each other") from error
        write_whole(path / _UNFINISHED, commit.encode())
        yield SweepFolder(path)


def _default_folder(parent: Path, commit: str) -> Path:
    earlier = sorted(parent.glob("[0-9][0-9][0-9][0-9]-*"))
    if earlier and (marker := earlier[-1] / _UNFINISHED).exists() and marker.read_text() == commit:
        return earlier[-1]
    number = int(earlier[-1].name[:4]) + 1 if earlier else 1
    return parent / f"{number:04}-{time.strftime('%Y%m%d')}"
