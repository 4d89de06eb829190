"""Runs each candidate file in a process of its own, beside the reference, and joins the rows."""

import dataclasses
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import kbench
from kbench.errors import BadInputError, KbenchError
from kbench.ops.job import COMPILED, OpsJob, PlannedRow, candidate_name
from kbench.ops.progress import WorkFolder
from kbench.results.environment import current_environment
from kbench.results.result import REFERENCE, Result
from kbench.runs.process import Command, CommandFailedError, RunningCommand
from kbench.timing.turns import TURNS_VARIABLE

_LEAST_START_UP_S = 120  # importing torch is not the candidate's time
# From a checkout, the worker must find this same kbench. It comes last, so that it hides none of the user's modules.
_START_WORKER = (
    "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('kbench.ops.worker', run_name='__main__')"
)


def run_apart(job: OpsJob, timeout_s: float) -> list[Result]:
    """A crash or a hang costs one row: a new process goes on from the next lineup."""
    results: list[Result] = []
    with tempfile.TemporaryDirectory(prefix="kbench-") as path:
        folder, number = WorkFolder(Path(path)), 0
        while True:
            folder.write_job(job, number)
            cause = _run_worker(folder, timeout_s)
            if refusal := folder.refusal():
                raise BadInputError(refusal)
            if (plan := folder.plan()) is None:
                raise KbenchError(f"{job.target} could not be loaded: {cause}")
            while (rows := folder.lineup(number)) is not None:
                results += rows
                number += 1
            if number < len(plan):
                results.append(failed_row(job, plan[number], cause))
                number += 1
            if number == len(plan):
                return results


def failed_row(job: OpsJob, row: PlannedRow, cause: str) -> Result:
    fallback = COMPILED if job.with_compile else REFERENCE
    params = row.params_of(candidate_name(job.candidate_file) if job.candidate_file else fallback)
    return Result(name=row.name, params=params, error=cause, environment=current_environment())


def joined(runs: Sequence[Sequence[Result]]) -> list[Result]:
    """Every process timed the reference. The first time stands for it; each speedup is over its own process's."""
    results: list[Result] = []
    references: set[tuple[str, str]] = set()
    for result in (result for run in runs for result in run):
        key = result.name, repr(result.params)
        if key not in references:
            results.append(result)
        if result.params["candidate"] == REFERENCE:
            references.add(key)
    return results


def with_own_trace(job: OpsJob, label: str) -> OpsJob:
    """Each process writes its own."""
    if job.timing.trace is None:
        return job
    path = Path(job.timing.trace)
    stem, dot, endings = path.name.partition(".")
    timing = dataclasses.replace(job.timing, trace=path.with_name(f"{stem}-{label}{dot}{endings}"))
    return dataclasses.replace(job, timing=timing)


def _run_worker(folder: WorkFolder, timeout_s: float) -> str:
    """Returns how it ended, for the row that it did not finish."""
    line = [sys.executable, "-c", _START_WORKER, str(folder.path), str(Path(kbench.__file__).parent.parent)]
    Path(folder.heartbeat).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as heartbeat:
        heartbeat.bind(folder.heartbeat)
        command = Command(line, timeout_s=max(timeout_s, _LEAST_START_UP_S))
        with command.started(os.environ.get(TURNS_VARIABLE, "")) as running:
            try:
                _follow(running, heartbeat, timeout_s)
            except CommandFailedError as error:
                return f"{error}; if it needs longer, raise --timeout-s"
            return running.failure() or "it ended the process"


def _follow(running: RunningCommand, heartbeat: socket.socket, timeout_s: float) -> None:
    while running.wait([heartbeat]):
        heartbeat.recv(1)
        running.waited_s, running.timeout_s = 0, timeout_s
