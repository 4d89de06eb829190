"""Tests the timer on kernels of known duration."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from kbench.results.result import Result
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.session import measure_cases
from kbench.timing.settings import Settings
from kbench.timing.spins import custom_operator_spin, numba_spin, spin_in_python

HOST_DELAY_US = 200
_SPIN_START_UP_US = 4
_DISPATCH_US = 15  # what torch's own Python round a custom operator may add to it


@dataclass(frozen=True)
class TimerCheck:
    name: str
    expected_us: float
    read_us: float | None
    tolerance_us: float

    @property
    def passed(self) -> bool:
        return self.read_us is not None and abs(self.read_us - self.expected_us) <= self.tolerance_us


def after_host_delay(fn: Callable[[], object]) -> Callable[[], object]:
    def delayed() -> object:
        spin_in_python(HOST_DELAY_US)
        return fn()

    return delayed


def check_timer(device: Device) -> tuple[list[TimerCheck], list[Result]]:
    settings = Settings(device=str(device.torch_device), threads=1, names_flags=True)
    checks, results = _check_spins(device, settings)
    if device.runs_kernels_on_host:
        more_checks, more_results = _check_host_kernels(device, settings)
        checks, results = checks + more_checks, results + more_results
    return checks, results


def _check_spins(device: Device, settings: Settings) -> tuple[list[TimerCheck], list[Result]]:
    short_us, long_us = device.test_spins_us
    spin = device.spin_kernel()
    short_spin = functools.partial(spin, short_us)
    cases = [
        Case(name=f"{short_us} us spin", fn=short_spin),
        Case(name=f"{long_us} us spin", fn=functools.partial(spin, long_us)),
        Case(name=f"{short_us} us spin after a delay", fn=after_host_delay(short_spin)),
    ]
    results = measure_cases(cases, settings)
    short, long, delayed = (result.kernel_time_us for result in results)
    gap_us, read_gap_us = long_us - short_us, long and short and long - short
    base_us = short or short_us
    checks = [
        TimerCheck(f"a {long_us} us kernel", long_us, long, 0.02 * long_us + _SPIN_START_UP_US),
        TimerCheck(f"the gap between {short_us} and {long_us} us", gap_us, read_gap_us, 0.02 * gap_us),
        TimerCheck(f"the short kernel after {HOST_DELAY_US} us of Python", base_us, delayed, 0.03 * base_us),
    ]
    return checks, results


def _check_host_kernels(device: Device, settings: Settings) -> tuple[list[TimerCheck], list[Result]]:
    """The kinds of work that Kineto alone misses or misreads on a CPU."""
    spin_us, spin = device.test_spins_us[1], device.spin_kernel()
    vector, array = torch.randn(65_536), np.ones(65_536)
    with ThreadPoolExecutor(1) as pool:
        spins: dict[str, Callable[[], object]] = {
            "a numba kernel": functools.partial(numba_spin(), spin_us),
            "a custom operator": functools.partial(custom_operator_spin(), vector, spin_us),
            "an operator on a worker thread": lambda: pool.submit(spin, spin_us).result(),
        }
        cases = [Case(name=name, fn=after_host_delay(fn)) for name, fn in spins.items()]
        cases += [
            Case(name="relu", fn=vector.relu),
            Case(name="NumPy's /", fn=lambda: array / array),
            Case(name="exp_ on its input", fn=torch.Tensor.exp_, inputs=[(vector.clone(),)]),
        ]
        results = measure_cases(cases, settings)
    checks = [
        TimerCheck(f"{result.name} after Python", spin_us, result.kernel_time_us, 0.03 * spin_us + _DISPATCH_US)
        for result in results[: len(spins)]
    ]
    for result in results[len(spins) :]:  # bare kernels, which fill their calls
        wall_us = result.wall_time_us or 0
        checks.append(
            TimerCheck(f"{result.name}, against its wall time", wall_us, result.kernel_time_us, 0.05 * wall_us + 2)
        )
    return checks, results
