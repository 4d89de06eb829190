"""Sets Kineto's times beside those of clocks that do not depend on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kbench.errors import describe
from kbench.results.result import Result
from kbench.timing.case import Case
from kbench.timing.devices.device import Device, OtherClock
from kbench.timing.session import run_cases
from kbench.timing.settings import Settings

_SPINS_US = (25, 500)
_TOLERANCE = 0.03
# One clock empties the cache between calls and the others do not, so the kernel must gain next to nothing from it.
_STREAM_CACHE_MULTIPLE = 40


@dataclass(frozen=True, kw_only=True)
class CrossCheck:
    kernel: str
    clock: str
    kineto_us: float | None
    clock_us: float | None = None
    error: str | None = None  # why that clock gave no time
    agrees: bool = False


def cross_check(device: Device) -> tuple[list[CrossCheck], list[Result]]:
    """Nothing, on a device that has no other clock."""
    clocks = device.other_clocks()
    if not clocks:
        return [], []
    kernels = _kernels(device)
    cases = [Case(name=name, fn=kernel) for name, kernel in kernels.items()]
    settings = Settings(device=str(device.torch_device), names_flags=True)
    # Each by itself, as the other clocks take them: a long kernel's power draw would lower the clock for the next.
    results = [run_cases([case], settings)[0].result for case in cases]
    with device.as_current():
        checks = [_compare(result, clock, kernels[result.name]) for result in results for clock in clocks]
    return checks, results


def _kernels(device: Device) -> dict[str, Callable[[], object]]:
    spin = device.spin_kernel()
    size_bytes = min(
        _STREAM_CACHE_MULTIPLE * (device.cache_bytes or device.flush_bytes), device.free_memory_bytes() // 4
    )
    source = torch.ones(size_bytes // 4, device=device.torch_device)
    return {
        **{f"spin of {spin_us} us": functools.partial(spin, spin_us) for spin_us in _SPINS_US},
        "pass over memory": functools.partial(torch.neg, source, out=torch.empty_like(source)),
    }


def _compare(result: Result, clock: OtherClock, kernel: Callable[[], object]) -> CrossCheck:
    kineto_us = result.kernel_time_us
    check = functools.partial(CrossCheck, kernel=result.name, clock=clock.name, kineto_us=kineto_us)
    try:
        clock_us = clock.time_us(kernel)
    except Exception as error:  # such as Triton finding no C compiler; the other checks still count
        return check(error=describe(error))
    if kineto_us is None:
        return check(clock_us=clock_us)
    margin_us = _TOLERANCE * kineto_us
    return check(clock_us=clock_us, agrees=-margin_us <= clock_us - kineto_us <= margin_us + clock.most_extra_us)
