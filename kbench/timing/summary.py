"""Turns a case's samples into its Result."""

from kbench.results.result import Notice, Result
from kbench.results.statistics import median, time_metrics
from kbench.timing import notices
from kbench.timing.case import Case
from kbench.timing.device import Device
from kbench.timing.tally import Tally
from kbench.timing.warmup import WarmupLog


def summarise(case: Case, device: Device, tally: Tally, warmup: WarmupLog, withheld: Notice | None) -> Result:
    """With `withheld`, or with no capture, the result has wall time only."""
    result = Result(
        name=case.name,
        params=case.params,
        description=case.description,
        metrics=time_metrics("wall_time", tally.wall_us),
        samples={"wall_time_us": tally.wall_us, "warmup_call_us": warmup.call_times_us},
    )
    found = [withheld]
    if tally.kernel_us and not withheld:
        _add_kernel_time(result, case, tally, device)
        found += [notices.outside_kernels(result.metrics["overhead_pct"], device), notices.slower_under_profiler(tally)]
    headline_us = result.samples.get("kernel_time_us", tally.wall_us)
    found += [notices.drift(headline_us), notices.noise(headline_us)]
    result.warnings = [notice for notice in found if notice]
    result.metrics |= {"calls": len(headline_us), "warmup_ms": warmup.worked_ms, "warmup_calls": warmup.calls}
    for name, amount in (("bytes", case.bytes), ("flops", case.flops)):
        if amount is not None:
            result.metrics[name] = int(amount) if amount == int(amount) else float(amount)
    return result


def _add_kernel_time(result: Result, case: Case, tally: Tally, device: Device) -> None:
    kernel_us, wall_us = median(tally.kernel_us), median(tally.wall_us)
    overhead_us = max(0.0, wall_us - kernel_us)
    result.metrics = {
        **time_metrics("kernel_time", tally.kernel_us),
        **result.metrics,
        "overhead_us": overhead_us,
        "overhead_pct": 100 * overhead_us / wall_us,
        "kernel_time_raw_us": median(tally.raw_us),
        "kernel_sum_us": median(tally.sum_us),
        "kernel_span_us": median(tally.span_us),
    }
    if result.metrics["overhead_pct"] > notices.UNSEEN_PCT and not device.is_asynchronous:
        result.method["mostly_unseen"] = True
    if case.bytes is not None and result.is_rated:
        result.metrics["bandwidth_gb_s"] = float(case.bytes) / kernel_us / 1e3
    if case.flops is not None and result.is_rated:
        result.metrics["gflop_s"] = float(case.flops) / kernel_us / 1e3
    result.samples = {"kernel_time_us": tally.kernel_us, **result.samples}
    result.kernels = tally.kernels
    if tally.event_costs_ns:
        result.method["event_cost_ns"] = round(median(tally.event_costs_ns), 1)
