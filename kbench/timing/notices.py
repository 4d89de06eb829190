"""The warnings of a measurement: each gives what was seen, the likely cause, and what to try."""

from kbench.results.result import Notice
from kbench.results.statistics import clearly_above, median, median_interval_pct
from kbench.timing.device import Device
from kbench.timing.tally import Tally
from kbench.units import percent_text, time_text

_DRIFT_MARGIN = 0.05
_DRIFT_LEAST_SAMPLES = 18
_NOISY_INTERVAL_PCT = 3
_OUTSIDE_KERNELS_PCT = 50
UNSEEN_PCT = 95  # of CPU time outside operators: the work that the call is about may well be there


def why_no_kernel_time(tally: Tally, device: Device) -> Notice | None:
    """The reason to give wall time only, if there is one."""
    if tally.has_hidden_kernels:
        return Notice(
            "hidden_kernels",
            "the call was compiled earlier, with kernels that Kineto cannot see, so there is wall time only; "
            "measure it before its first call, or set TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE=1",
        )
    if tally.calls_without_work:
        calls = len(tally.kernel_us)
        which = "the call" if tally.calls_without_work == calls else f"{tally.calls_without_work} of {calls} calls"
        if device.is_asynchronous:
            return Notice("no_kernels", f"{which} launched nothing on the GPU, so there is wall time only")
        return Notice(
            "no_kernels",
            f"{which} ran no torch operator, so there is wall time only; Kineto sees NumPy or an "
            "extension only once it is registered with torch.library",
        )
    if not device.is_asynchronous and (tally.kernel_exceeds_wall or not tally.has_kernel_time):
        return Notice(
            "profiler_distortion",
            f"operators read {time_text(median(tally.kernel_us))} under the profiler in a call that takes "
            f"{time_text(median(tally.wall_us))} without it, so there is wall time only; they are too small "
            "or too many for Kineto, or the machine is busy",
        )
    return None


def drift(times_us: list[float]) -> Notice | None:
    third = len(times_us) // 3
    if len(times_us) < _DRIFT_LEAST_SAMPLES:
        return None
    early, late = times_us[:third], times_us[-third:]
    if not (clearly_above(early, late, _DRIFT_MARGIN) or clearly_above(late, early, _DRIFT_MARGIN)):
        return None
    return Notice(
        "drift",
        f"calls went from {time_text(median(early))} to {time_text(median(late))} during the run; the device "
        "was still warming up, or other work came or went: try a longer --warmup-ms",
    )


def slower_under_profiler(tally: Tally) -> Notice | None:
    if not tally.kernel_exceeds_wall:
        return None
    return Notice(
        "drift",
        "kernel time is above the wall time taken before it; the GPU slowed down as it heated up, or "
        "profiling slows this kernel: try a longer --warmup-ms",
    )


def noise(times_us: list[float]) -> Notice | None:
    interval_pct = median_interval_pct(times_us)
    if interval_pct is None:
        return Notice("noise", f"{len(times_us)} calls are too few to show the spread: raise --iters")
    if interval_pct <= _NOISY_INTERVAL_PCT:
        return None
    return Notice(
        "noise",
        f"the median is known only to {percent_text(interval_pct)}; the machine is busy, or calls differ in "
        "their work: stop other programs, or raise --budget-ms or --iters",
    )


def throttling(cause: str | None) -> Notice | None:
    if cause is None:
        return None
    return Notice("throttling", f"the device was held back by {cause}, so times may be longer than it allows")


def outside_kernels(overhead_pct: float, device: Device) -> Notice | None:
    if overhead_pct <= _OUTSIDE_KERNELS_PCT:
        return None
    cause = (
        "launches, syncs and host code take the rest; --cuda-graph shows how much of it can go"
        if device.is_asynchronous
        else "the rest is Python, or work that Kineto cannot see, such as NumPy or another thread"
    )
    if overhead_pct > UNSEEN_PCT and not device.is_asynchronous:
        cause += ", so no rate or speedup is given"
    return Notice("outside_kernels", f"kernels are only {percent_text(100 - overhead_pct)} of wall time; {cause}")
