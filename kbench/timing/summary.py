"""Turns a case's samples into its Result."""

from kbench.results.result import Result
from kbench.results.statistics import median, time_metrics
from kbench.timing.case import Case
from kbench.timing.reading import Reading
from kbench.timing.warmup import WarmupLog


def summarise(case: Case, reading: Reading, warmup: WarmupLog) -> Result:
    wall_us = reading.tally.wall_us
    result = Result(
        name=case.name,
        params=case.params,
        description=case.description,
        metrics=time_metrics("wall_time", wall_us),
        samples={"wall_time_us": wall_us, "warmup_call_us": warmup.call_times_us},
    )
    if reading.kernel_us:
        _add_kernel_time(result, case, reading)
    result.metrics |= {"calls": len(reading.headline_us), "warmup_ms": warmup.worked_ms, "warmup_calls": warmup.calls}
    for name, amount in (("bytes", case.bytes), ("flops", case.flops)):
        if amount is not None:
            result.metrics[name] = int(amount) if amount == int(amount) else float(amount)
    return result


def _add_kernel_time(result: Result, case: Case, reading: Reading) -> None:
    calls = [call for call in reading.tally.profiled if call.busy_ns]
    kernel_us, wall_us = median(reading.kernel_us), median(reading.tally.wall_us)
    overhead_us = max(0.0, wall_us - kernel_us)
    sum_us = [reading.corrected_us(call.sum_ns, call.cost_in_kernels_ns * call.sum_ns / call.busy_ns) for call in calls]
    span_us = [reading.corrected_us(call.span_ns, call.cost_in_span_ns) for call in calls]
    result.metrics = {
        **time_metrics("kernel_time", reading.kernel_us),
        **result.metrics,
        "overhead_us": overhead_us,
        "overhead_pct": 100 * overhead_us / wall_us,
        "kernel_time_raw_us": median([call.busy_ns / 1e3 for call in reading.tally.profiled]),
        "kernel_sum_us": median(sum_us),
        "kernel_span_us": median(span_us),
    }
    if reading.interval_pct is not None:
        result.metrics["kernel_time_interval_pct"] = reading.interval_pct
    if case.bytes is not None:
        result.metrics["bandwidth_gb_s"] = float(case.bytes) / kernel_us / 1e3
    if case.flops is not None:
        result.metrics["gflop_s"] = float(case.flops) / kernel_us / 1e3
    result.samples = {"kernel_time_us": reading.kernel_us, **result.samples}
    result.kernels = reading.kernels()
    if reading.tally.event_cost_ns is not None:
        result.method["event_cost_ns"] = round(reading.tally.event_cost_ns, 1)
