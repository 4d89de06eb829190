"""Finds the quickest tiling for a request by trying a few."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import torch

from kbench.embeddings.gpu.launch import GpuKernel
from kbench.embeddings.gpu.tiling import Tiling
from kbench.embeddings.reference import find_error
from kbench.embeddings.requests import Request
from kbench.errors import KbenchError, describe
from kbench.results.statistics import median
from kbench.timing.devices.device import Device
from kbench.timing.runner import cache_flusher

_BUILDING_S = 8.0  # for compiling and checking
_TIMING_S = 1.5
_LEAST_TURNS, _MOST_TURNS = 3, 100
_LEAST_GAIN = 0.02  # a smaller one may be noise, and would make the choice differ from run to run


def tune(kernel: GpuKernel, request: Request, tilings: Sequence[Tiling], device: Device) -> Tiling:
    """The first of `tilings` that is right, unless another is clearly quicker."""
    times_us = _times_us(kernel, request, _right_tilings(kernel, request, tilings), device)
    first, quickest = next(iter(times_us)), min(times_us, key=times_us.__getitem__)
    return quickest if times_us[quickest] < (1 - _LEAST_GAIN) * times_us[first] else first


def reads_memory(kernel: GpuKernel, device: Device) -> bool:
    """Whether the tables are too large to stay in the cache from one batch to the next."""
    return kernel.tables.buffer.nbytes > (device.cache_bytes or math.inf)


def _right_tilings(kernel: GpuKernel, request: Request, tilings: Sequence[Tiling]) -> list[Tiling]:
    """Of as many as there is time to compile."""
    right: list[Tiling] = []
    problems = []
    start_s = time.monotonic()
    for tried, tiling in enumerate(tilings):
        spent_s = time.monotonic() - start_s
        if right and spent_s + spent_s / tried > _BUILDING_S:
            break
        if problem := _problem_of(kernel, request, tiling):
            problems.append(f"with {tiling}, {problem}")
        else:
            right.append(tiling)
    if not right:
        raise KbenchError(f"kbench's GPU kernel works with none of its tilings here: {problems[0]}")
    return right


def _problem_of(kernel: GpuKernel, request: Request, tiling: Tiling) -> str | None:
    try:
        output = kernel.launch(tiling, request)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler raises many kinds
        return f"it failed: {describe(error)}"
    problem = find_error(
        kernel.tables,
        kernel.lookup,
        request,
        output,
        feature_tables=kernel.feature_tables,
        allows_fp16_rows=False,
        allows_worst_sums=True,  # the tables and the request are a user's, and need not be random
    )
    output.view(torch.uint8).fill_(0xFF)  # the next tiling gets this memory, and must not find the answer in it
    return problem


def _times_us(kernel: GpuKernel, request: Request, tilings: Sequence[Tiling], device: Device) -> dict[Tiling, float]:
    """In turns, and not by Kineto, which would slow every later launch of the process."""
    flush: Callable[[], object] | None = None
    if reads_memory(kernel, device) and 2 * device.flush_bytes < device.free_memory_bytes():
        flush = cache_flusher(device, device.flush_bytes)  # or the one request would find its rows in the cache
    samples_us: dict[Tiling, list[float]] = {tiling: [] for tiling in tilings}
    deadline_s = time.monotonic() + _TIMING_S
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.monotonic() > deadline_s:
            break
        for tiling, own_us in samples_us.items():
            if flush:
                flush()
            own_us.append(device.queued_time_us(functools.partial(kernel.launch, tiling, request)))
    return {tiling: median(own_us) for tiling, own_us in samples_us.items()}
