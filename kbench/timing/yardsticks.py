"""How fast the machine itself was during a measurement, so that a comparison can tell its changes from the code's.

Whoever shares a core slows all code on it, by up to half. These routines use neither torch nor the code under test.
"""

import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from kbench.results.method import SCHEDULER
from kbench.results.statistics import median

_CALLS = 5
_SHAPE = 4, 32, 32  # matrices so small that no BLAS starts threads for them
_PAGE_BYTES = 4096
_THREADS = Path("/proc/self/task")
_MOST_STRETCH = 1000
_PREEMPTED_FROM_US = 500  # most shorter calls run undisturbed however long the thread waits, and so does their median


class Yardsticks:
    def __init__(self) -> None:
        self._readings: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def beside_calls(self, call_us: float) -> Iterator[None]:
        """Takes one reading of each, for the calls that are made inside."""
        may_be_stretched = call_us >= _PREEMPTED_FROM_US
        waited_ns, start_ns = _waited_ns() if may_be_stretched else 0, time.perf_counter_ns()
        yield
        elapsed_ns = time.perf_counter_ns() - start_ns
        waited_share = max(0, _waited_ns() - waited_ns) / elapsed_ns if may_be_stretched else 0
        self._readings[SCHEDULER].append(1 / max(1 / _MOST_STRETCH, 1 - waited_share))
        for name, routine in _routines().items():
            self._readings[name].append(median([_time_us(routine) for _ in range(_CALLS)]))

    def medians(self) -> dict[str, float]:
        """Microseconds for each routine. For the scheduler, the factor by which waiting for a core stretched calls."""
        return {name: round(median(readings), 3) for name, readings in self._readings.items()}


@functools.cache
def _routines() -> dict[str, Callable[[], object]]:
    # Where the arrays lie in a page changes their speed, so that is fixed.
    size = 2 * math.prod(_SHAPE)
    memory = np.full(size + _PAGE_BYTES, 0.5, np.float32)
    start = -memory.ctypes.data % _PAGE_BYTES // memory.itemsize
    values, output = memory[start : start + size].reshape(2, *_SHAPE)
    return {
        "scalar": functools.partial(sum, list(range(256)) * 8),
        "vector": functools.partial(np.exp, values, out=output),
        "matrix": functools.partial(np.matmul, values, values, out=output),
    }


def _time_us(routine: Callable[[], object]) -> float:
    start_ns = time.perf_counter_ns()
    routine()
    return (time.perf_counter_ns() - start_ns) / 1e3


def _waited_ns() -> int:
    """The time spent waiting for a core; only Linux tells. Among torch's threads, each one's wait holds up all."""
    threads = _THREADS.glob("*") if torch.get_num_threads() > 1 else [_THREADS / str(threading.get_native_id())]
    waited_ns = 0
    for thread in threads:
        with contextlib.suppress(OSError):
            waited_ns += int((thread / "schedstat").read_text().split()[1])
    return waited_ns
