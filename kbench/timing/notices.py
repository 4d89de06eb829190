"""The warnings of a measurement: each gives what was seen, the likely cause, and what to try."""

import torch

from kbench.results.method import SCHEDULER
from kbench.results.result import Notice
from kbench.results.statistics import MIN_SAMPLES_FOR_INTERVAL, clearly_above, median
from kbench.timing.devices.device import Device
from kbench.timing.reading import Reading
from kbench.timing.settings import Settings
from kbench.units import percent_text, time_text

_DRIFT_MARGIN = 0.05
_DRIFT_LEAST_SAMPLES = 18
_HARMLESS_STRETCH = 1.1
_NOISY_INTERVAL_PCT = 3
_ABOVE_WALL_MARGIN = 0.03
_LAUNCH_BOUND_PCT = 50

NOT_FINITE = Notice(
    "not_finite",
    "the output was finite in the first call and is not in the last, so the calls did not all do the same work; "
    "the function changes state that it reads again: reset that in setup, or pass the tensors through inputs",
)


def notices_on(reading: Reading, device: Device, settings: Settings, period: int) -> list[Notice]:
    found = [_no_kernels(reading, device), drift(reading.headline_us, settings, period), _noise(reading, settings)]
    found.append(_shared_core(reading, settings))
    if reading.kernel_us and device.has_streams:
        found += [_launch_bound(reading, settings), _above_wall(reading, settings)]
    return [notice for notice in found if notice]


def throttling(cause: str | None) -> Notice | None:
    if cause is None:
        return None
    return Notice("throttling", f"the device was held back by {cause}, so times may be longer than it allows")


def _no_kernels(reading: Reading, device: Device) -> Notice | None:
    calls = reading.tally.profiled
    if reading.kernel_us or not calls:
        return None
    idle_count = sum(not call.busy_ns for call in calls)
    which = "the call" if idle_count == len(calls) else f"{idle_count} of {len(calls)} calls"
    seen = "only ran Python, slept or waited" if device.runs_kernels_on_host else "launched nothing on the GPU"
    return Notice("no_kernels", f"{which} {seen}, so there is wall time only")


def drift(times_us: list[float], settings: Settings, period: int = 1) -> Notice | None:
    """Where inputs differ in size, only whole rotations of `period` calls can be compared."""
    third = len(times_us) // 3 // period * period
    if len(times_us) < _DRIFT_LEAST_SAMPLES or not third:
        return None
    early, late = times_us[:third], times_us[-third:]
    if not (clearly_above(early, late, _DRIFT_MARGIN) or clearly_above(late, early, _DRIFT_MARGIN)):
        return None
    return Notice(
        "drift",
        f"calls went from {time_text(median(early))} to {time_text(median(late))} during the run; the device "
        f"was still warming up, or other work came or went: try a longer {settings.option('warmup_ms')}",
    )


def _noise(reading: Reading, settings: Settings) -> Notice | None:
    iters, budget = settings.option("iters"), settings.option("budget_ms")
    if len(reading.headline_us) < MIN_SAMPLES_FOR_INTERVAL:
        return Notice("noise", f"{len(reading.headline_us)} calls are too few to show the spread: raise {iters}")
    if (reading.interval_pct or 0) <= _NOISY_INTERVAL_PCT:
        return None
    return Notice(
        "noise",
        f"the median is known only to {percent_text(reading.interval_pct or 0)}; the machine is busy, or calls "
        f"differ in their work: stop other programs, or raise {iters if settings.iters else budget}",
    )


def _shared_core(reading: Reading, settings: Settings) -> Notice | None:
    stretch = reading.tally.yardsticks.medians().get(SCHEDULER, 1)
    if stretch <= _HARMLESS_STRETCH:
        return None
    fewer_threads = f", or lower {settings.option('threads')}" if torch.get_num_threads() > 1 else ""
    return Notice(
        "shared_core",
        f"the calls waited for a core {percent_text(100 * (1 - 1 / stretch))} of the time, and that is in their "
        f"times: stop other programs{fewer_threads}",
    )


def _launch_bound(reading: Reading, settings: Settings) -> Notice | None:
    kernel_pct = 100 * median(reading.kernel_us) / median(reading.tally.wall_us)
    if kernel_pct >= _LAUNCH_BOUND_PCT:
        return None
    return Notice(
        "outside_kernels",
        f"kernels are only {percent_text(kernel_pct)} of wall time; launches, syncs and host code take the rest; "
        f"{settings.option('cuda_graph')} shows how much of it can go",
    )


def _above_wall(reading: Reading, settings: Settings) -> Notice | None:
    if not clearly_above(reading.kernel_us, reading.tally.wall_us, _ABOVE_WALL_MARGIN):
        return None
    return Notice(
        "above_wall",
        "kernel time is above the wall time taken before it; the GPU slowed down as it heated up, or "
        f"profiling slows this kernel: try a longer {settings.option('warmup_ms')}",
    )
