"""A slot is a place that runs one case at a time: a GPU, or all the CPUs of a machine."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbench.errors import BadInputError
from kbench.results.result import Result
from kbench.runs.process import Command, CommandFailedError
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


def local_stages(gpus: Sequence[int] | None) -> list[Stage]:
    if not gpus:
        return [Stage([run_here])]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible is not None else [str(number) for number in range(max(gpus) + 1)]
    if max(gpus) >= len(names) or not names[0]:
        raise BadInputError(f"--gpus counts within CUDA_VISIBLE_DEVICES, which is {visible!r}")
    on_gpus = [
        functools.partial(run_here, on_gpu=True, variables={"CUDA_VISIBLE_DEVICES": names[gpu]}) for gpu in set(gpus)
    ]
    return gpu_then_cpu(on_gpus, [run_here])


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
) -> list[Result]:
    line = [sys.executable, "-m", "kbench", *point.arguments]
    if on_gpu and point.device is None:
        line.append("--device=cuda")  # so that a missing GPU is an error, and not a CPU run beside other cases
    try:
        return Command(line, folder, variables, timeout_s).run(cancelled)
    except CommandFailedError as error:
        return error.results if any(result.error for result in error.results) else failure(point, str(error))


def failure(point: Point, cause: str) -> list[Result]:
    label = _HOST_OR_FOLDER.sub("", point.label)
    return [Result(name=point.arguments[0], params={"case": label}, error=_HOST_OR_FOLDER.sub("", cause))]
