"""Tests the timer on kernels of known duration."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kbench.results.result import Result
from kbench.results.statistics import median
from kbench.timing.case import Case
from kbench.timing.device import Device
from kbench.timing.operators import as_operator
from kbench.timing.session import measure_cases
from kbench.timing.settings import Settings

HOST_DELAY_US = 200
_SPINS_US = {True: (5, 25), False: (100, 300)}  # by Device.is_asynchronous
_CALIBRATION_CYCLES = 40_000_000
_SPIN_START_UP_US = 4


@dataclass(frozen=True)
class Check:
    name: str
    expected_us: float
    read_us: float | None
    tolerance_us: float

    @property
    def passed(self) -> bool:
        return self.read_us is not None and abs(self.read_us - self.expected_us) <= self.tolerance_us


def spin_on_host(duration_us: float) -> None:
    end_ns = time.perf_counter_ns() + duration_us * 1e3
    while time.perf_counter_ns() < end_ns:
        pass


def after_host_delay(fn: Callable[[], object]) -> Callable[[], object]:
    def delayed() -> object:
        spin_on_host(HOST_DELAY_US)
        return fn()

    return delayed


def spin_kernel(device: Device) -> Callable[[float], object]:
    """A kernel that lasts the microseconds that it is given, plus its own start-up."""
    if not device.is_asynchronous:
        return as_operator("spin", "(float duration_us) -> ()", spin_on_host)

    def spin_cycles(cycles: int) -> None:
        with torch.cuda.device(device.torch_device):
            torch.cuda._sleep(cycles)

    def time_us(cycles: int) -> float:
        device.synchronize()
        start_ns = time.perf_counter_ns()
        spin_cycles(cycles)
        device.synchronize()
        return (time.perf_counter_ns() - start_ns) / 1e3

    # The GPU counts cycles. Their rate comes from the host's clock, so it owes nothing to Kineto.
    cycles_per_us = _CALIBRATION_CYCLES / median([time_us(_CALIBRATION_CYCLES) - time_us(1) for _ in range(9)])
    return lambda duration_us: spin_cycles(round(duration_us * cycles_per_us))


def check_timer(device: Device) -> tuple[list[Check], list[Result]]:
    short_us, long_us = _SPINS_US[device.is_asynchronous]
    spin = spin_kernel(device)
    short_spin = functools.partial(spin, short_us)
    cases = [
        Case(name=f"{short_us} us spin", fn=short_spin),
        Case(name=f"{long_us} us spin", fn=functools.partial(spin, long_us)),
        Case(name=f"{short_us} us spin after a delay", fn=after_host_delay(short_spin)),
    ]
    results = measure_cases(cases, Settings(device=str(device.torch_device), threads=1))
    short, long, delayed = (result.kernel_time_us for result in results)
    gap_us = long_us - short_us
    base_us = short or short_us
    checks = [
        Check(f"a {long_us} us kernel", long_us, long, 0.02 * long_us + _SPIN_START_UP_US),
        Check(f"the gap between {short_us} and {long_us} us", gap_us, long and short and long - short, 0.02 * gap_us),
        Check(f"the short kernel after {HOST_DELAY_US} us of Python", base_us, delayed, 0.03 * base_us),
    ]
    return checks, results
