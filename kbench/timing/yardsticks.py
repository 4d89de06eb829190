"""How fast the machine itself was during a measurement, so that a comparison can tell its changes from the code's.

Whoever shares a core slows all code on it, by up to half. These routines use neither torch nor the code under test.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kbench.results.statistics import median

_CALLS = 5
_SIDE = 64
_PAGE_BYTES = 4096
_SCHEDULER_COUNTS = Path("/proc/thread-self/schedstat")
_PREEMPTED_FROM_US = 500  # most shorter calls run undisturbed however long the thread waits, and so does their median


class Yardsticks:
    def __init__(self) -> None:
        self._readings: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def beside_calls(self, call_us: float) -> Iterator[None]:
        """Takes one reading of each, for the calls that are made inside."""
        waited_ns, start_ns = _waited_ns(), time.perf_counter_ns()
        yield
        elapsed_ns = time.perf_counter_ns() - start_ns
        if call_us >= _PREEMPTED_FROM_US:
            self._readings["scheduler"].append(elapsed_ns / max(1, elapsed_ns - (_waited_ns() - waited_ns)))
        else:
            self._readings["scheduler"].append(1.0)
        for name, routine in _routines().items():
            self._readings[name].append(median([_time_us(routine) for _ in range(_CALLS)]))

    def medians(self) -> dict[str, float]:
        """Microseconds for each routine. For the scheduler, the factor by which waiting for a core stretched calls."""
        return {name: round(median(readings), 3) for name, readings in self._readings.items()}


@functools.cache
def _routines() -> dict[str, Callable[[], object]]:
    # Where the arrays lie in a page changes their speed, so that is fixed.
    memory = np.full(4 * _SIDE**2 + _PAGE_BYTES, 0.5, np.float32)
    start = -memory.ctypes.data % _PAGE_BYTES // memory.itemsize
    values, output = memory[start : start + 2 * _SIDE**2].reshape(2, _SIDE, _SIDE)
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
    """The time that this thread has spent waiting for a core. Only Linux tells."""
    with contextlib.suppress(OSError):
        return int(_SCHEDULER_COUNTS.read_text().split()[1])
    return 0
