"""Calls a case: to warm it, to time it by the host's clock, or inside named ranges."""

import math
import time
from collections.abc import Callable

import torch
from torch.autograd.profiler import record_function

from kbench.errors import BadInputError
from kbench.timing.case import Case
from kbench.timing.device import Device
from kbench.timing.state import paused_gc
from kbench.timing.turns import give_way
from kbench.units import bytes_text

_REFILL_CACHE_US = 10_000  # at memory speed, time to replace any cache's content several times over
_WAKE_UP_US = {False: 500, True: 10_000}  # by Device.is_asynchronous: a GPU is slower to raise its clocks
_NO_LEAD_IN_FROM_US = 200_000


def cache_flusher(device: Device, flush_bytes: int) -> Callable[[], object]:
    """It reads, since written lines would be written back at the timed kernel's cost."""
    if flush_bytes > device.free_memory_bytes():
        raise BadInputError(f"a cache flush of {bytes_text(flush_bytes)} does not fit in free memory")
    return torch.ones(math.ceil(flush_bytes / 4), dtype=torch.float32, device=device.torch_device).sum


class Runner:
    def __init__(self, case: Case, device: Device, flush: Callable[[], object] | None = None) -> None:
        self.case = case
        self.device = device
        self._flush = flush
        self.call_us = 1.0  # elapsed for one call and its setup, as of the last warm()

    def warm(self, first: int, count: int) -> float:
        """Make calls `first` onwards of the rotation, back to back. Returns microseconds of work, less setup."""
        fn, inputs, setup = self.case.fn, self.case.inputs, self.case.setup
        setup_ns = 0
        start_ns = time.perf_counter_ns()
        for number in range(first, first + count):
            if setup:
                self.device.synchronize()
                setup_start_ns = time.perf_counter_ns()
                setup()
                self.device.synchronize()
                setup_ns += time.perf_counter_ns() - setup_start_ns
            fn(*inputs[number % len(inputs)])
        self.device.synchronize()
        elapsed_ns = time.perf_counter_ns() - start_ns
        self.call_us = max(elapsed_ns / count / 1e3, 0.1)
        return (elapsed_ns - setup_ns) / 1e3

    def lead_in(self, first: int) -> None:
        """Make the calls that precede call `first`, so that it finds the caches as steady rotation leaves them."""
        wake_up_us = _WAKE_UP_US[self.device.is_asynchronous] + give_way()
        if self.call_us < _NO_LEAD_IN_FROM_US:
            refill = min(len(self.case.inputs), _REFILL_CACHE_US / self.call_us)
            count = math.ceil(max(refill, min(wake_up_us / self.call_us, 200)))
            self.warm(first - count, count)

    def wall_times_us(self, first: int, count: int) -> list[float]:
        fn, inputs, clock_ns = self.case.fn, self.case.inputs, time.perf_counter_ns
        synchronize = self.device.synchronize if self.device.is_asynchronous else None
        times_us = []
        with paused_gc():
            for number in range(first, first + count):
                arguments = inputs[number % len(inputs)]
                self.prepare()
                start_ns = clock_ns()
                fn(*arguments)
                if synchronize:
                    synchronize()
                times_us.append((clock_ns() - start_ns) / 1e3)
        return times_us

    def call_in_ranges(self, first: int, count: int, range_name: str) -> None:
        fn, inputs = self.case.fn, self.case.inputs
        with paused_gc():
            for number in range(first, first + count):
                arguments = inputs[number % len(inputs)]
                self.prepare()
                with record_function(range_name):
                    fn(*arguments)
                self.device.synchronize()

    def prepare(self) -> None:
        """The flush comes last, or setup would bring its data back into the cache."""
        if self.case.setup:
            self.case.setup()
        if self._flush:
            self._flush()
        if self.case.setup or self._flush:
            self.device.synchronize()
