"""Totals over the events of a trace."""

import re
from collections.abc import Iterable, Mapping

from kbench.results.result import Kernel
from kbench.trace.attribute import union_ns
from kbench.trace.events import KERNEL, MEMCPY, MEMSET, Event, Trace

_STEP_NAME = re.compile(r"ProfilerStep#\d+")


def profiler_steps(trace: Trace) -> list[Event]:
    return [event for event in trace.host_ranges if _STEP_NAME.fullmatch(event.name)]


def device_totals(trace: Trace) -> dict[str, float]:
    """Counts and times of all GPU work in the trace."""
    kernels = [event for event in trace.device_work if event.cat == KERNEL]
    launched = {api_call.correlation for api_call in trace.api_calls} - {None}
    return {
        "kernel_count": len(kernels),
        "kernel_total_us": total_us(kernels),
        "kernel_busy_us": union_ns(kernels) / 1e3,
        "memcpy_total_us": total_us(event for event in trace.device_work if event.cat == MEMCPY),
        "memset_total_us": total_us(event for event in trace.device_work if event.cat == MEMSET),
        "kernels_without_launch": sum(event.correlation not in launched for event in kernels),
    }


def total_us(events: Iterable[Event]) -> float:
    return sum(event.end_ns - event.start_ns for event in events) / 1e3


def kernel_totals(work: Iterable[Event], operator_of: Mapping[int, str] | None = None) -> list[Kernel]:
    """A row a name, the longest first. With `operator_of`, by event position: a row a name and operator."""
    durations_ns: dict[tuple[str, str | None], list[int]] = {}
    for event in work:
        key = event.name, operator_of.get(event.position) if operator_of else None
        durations_ns.setdefault(key, []).append(event.end_ns - event.start_ns)
    kernels = [
        Kernel(name, len(durations), sum(durations) / 1e3, operator)
        for (name, operator), durations in durations_ns.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.total_us)
