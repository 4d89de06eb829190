"""A slot is a place that runs one case at a time: a GPU, or all the CPUs of a machine."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbench.errors import BadInputError
from kbench.git import without_git_location
from kbench.results.result import Result
from kbench.runs import forks
from kbench.runs.forks import ForkParent
from kbench.runs.process import KBENCH, Command, CommandFailedError
from kbench.runs.sweep_file import Point

_HOST_OR_FOLDER = re.compile(r"\w+://\S+|(?<![\w.])/\S*/")  # a result file names neither

Slot = Callable[[Point, float, threading.Event], list[Result]]  # the float is a timeout in seconds


class SlotLostError(Exception):
    """The slot is gone for good, through no fault of the case."""


@dataclass(frozen=True)
class Stage:
    """Slots that work at the same time, on the cases that they take. Stages follow one another."""

    slots: Sequence[Slot]
    takes: Callable[[Point], bool] = lambda point: True


class LocalSlot:
    """Forks its cases from one parent. Forks share a layout of memory, so a case's next repeat gets a new parent."""

    def __init__(self, gpu_name: str | None = None) -> None:
        self._variables = {} if gpu_name is None else {"CUDA_VISIBLE_DEVICES": gpu_name}
        self._parent: ForkParent | None = None
        self._forked: set[Point] = set()

    def __call__(self, point: Point, timeout_s: float, cancelled: threading.Event) -> list[Result]:
        if point in self._forked:
            self.close()
        if self._parent is None and forks.IS_SAFE and point.arguments[0] != "llm":  # which has no use for torch
            self._parent = ForkParent(without_git_location() | self._variables)
        self._forked.add(point)
        return run_here(point, timeout_s, cancelled, bool(self._variables), self._variables, fork_parent=self._parent)

    def close(self) -> None:
        if self._parent:
            self._parent.close()
        self._parent, self._forked = None, set()


@contextlib.contextmanager
def local_stages(gpus: Sequence[int] | None) -> Iterator[list[Stage]]:
    on_gpus, on_cpu = [LocalSlot(name) for name in _gpu_names(gpus)] if gpus else [], LocalSlot()
    try:
        yield gpu_then_cpu(on_gpus, [on_cpu]) if gpus else [Stage([on_cpu])]
    finally:
        for slot in (*on_gpus, on_cpu):
            slot.close()


def _gpu_names(gpus: Sequence[int]) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible is not None else [str(number) for number in range(max(gpus) + 1)]
    if max(gpus) >= len(names) or not names[0]:
        raise BadInputError(f"--gpus counts within CUDA_VISIBLE_DEVICES, which is {visible!r}")
    return [names[gpu] for gpu in set(gpus)]


def gpu_then_cpu(gpu_slots: Sequence[Slot], cpu_slots: Sequence[Slot]) -> list[Stage]:
    """A CPU case needs its machine to itself, so those wait until the GPU cases are done."""
    return [Stage(gpu_slots, lambda point: not point.keeps_to_cpu), Stage(cpu_slots, lambda point: point.keeps_to_cpu)]


def run_here(
    point: Point,
    timeout_s: float,
    cancelled: threading.Event | None,
    on_gpu: bool = False,
    variables: Mapping[str, str] = {},
    folder: Path | None = None,
    fork_parent: ForkParent | None = None,
) -> list[Result]:
    line = [*KBENCH, *point.arguments]
    if on_gpu and point.device is None:
        line.append("--device=cuda")  # so that a missing GPU is an error, and not a CPU run beside other cases
    try:
        return Command(line, folder, variables, timeout_s, fork_parent).run(cancelled)
    except CommandFailedError as error:
        return error.results if any(result.error for result in error.results) else failure(point, str(error))


def failure(point: Point, cause: str) -> list[Result]:
    label = _HOST_OR_FOLDER.sub("", point.label)
    return [Result(name=point.arguments[0], params={"case": label}, error=_HOST_OR_FOLDER.sub("", cause))]
