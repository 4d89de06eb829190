"""Runs rebuilt calls in another process. torch does not check every argument, and a wrong one can crash it.

This file imports no torch, unless a call fails.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kbench.errors import KbenchError, describe_signal
from kbench.results.result import Result
from kbench.timing.settings import Settings
from kbench.timing.tracing import NOT_RUN, Timed, export_trace
from kbench.trace.operators import OperatorGroup


@dataclass(frozen=True)
class Job:
    """The worker answers once for each of `rows`: with its Timed, or with the source of its benchmark file."""

    groups: Sequence[OperatorGroup]  # all of the trace's, which give the types in lists
    rows: range
    settings: Settings
    writes_source: bool = False


class WorkerError(KbenchError):
    """The row under way failed, and left the process unfit for another."""


def replay(groups: Sequence[OperatorGroup], count: int, device_name: str, settings: Settings) -> list[Result]:
    """A result for each of the first `count` groups. One that cannot be rebuilt is declined, with the reason."""
    timed: list[Timed] = []
    while (first := len(timed)) < count:
        try:
            for entry in _answers(Job(groups, range(first, count), settings)):
                assert isinstance(entry, Timed)
                timed.append(entry)
        except WorkerError as error:
            # An earlier row may have damaged the process, so a row takes the blame only in a process of its own.
            if len(timed) == first:
                timed.append(Timed(_failure(groups[first], settings, str(error)), NOT_RUN, []))
    for entry, group in zip(timed, groups, strict=False):
        entry.result.metrics |= {"recorded_time_us": group.total_us / group.calls, "recorded_calls": group.calls}
        entry.result.method.recorded_on = device_name
    if settings.trace is not None:
        export_trace(settings.trace, [entry for entry in timed if entry.warmup_unix_ns != NOT_RUN])
    return [entry.result for entry in timed]


def written_source(groups: Sequence[OperatorGroup], place: int, settings: Settings) -> str:
    """Of a benchmark file for the group at `place`, whose call has run here."""
    try:
        [source] = _answers(Job(groups, range(place, place + 1), settings, writes_source=True))
    except WorkerError as error:
        raise KbenchError(f"#{place + 1} cannot be rebuilt: {error}") from error
    return str(source)


def _failure(group: OperatorGroup, settings: Settings, cause: str) -> Result:
    from kbench.ops.replay.family import params_of

    return Result(name=group.name, params=params_of(group, settings), error=cause)


def _answers(job: Job) -> Iterator[object]:
    line = [sys.executable, "-P", "-m", "kbench.ops.replay.worker"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # kbench may be run from a checkout
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as worker:
        assert worker.stdin and worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError), worker.stdin:  # the read below finds how it ended
                pickle.dump(job, worker.stdin)
            for _ in job.rows:
                try:
                    answer = pickle.load(worker.stdout)
                except (EOFError, pickle.UnpicklingError) as error:
                    raise WorkerError(_ending(worker.wait())) from error
                if isinstance(answer, KbenchError):
                    raise answer
                yield answer
            worker.wait()
        finally:
            worker.kill()


def _ending(status: int) -> str:
    return f"its process exited with {status}" if status >= 0 else f"its process {describe_signal(-status)}"
