"""The Result of a trace that anyone recorded."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.results.environment import Environment
from kbench.results.kernel_names import short_kernel_name
from kbench.results.method import Method
from kbench.results.result import Notice, Params, Result
from kbench.results.statistics import median
from kbench.tables import plain
from kbench.trace import attribute
from kbench.trace.attribute import Call
from kbench.trace.events import ANNOTATION, OWN_CALL_PREFIX, Event, Trace, is_launch
from kbench.trace.read import read_trace
from kbench.trace.summarise import DeviceUse, device_totals, device_uses, kernel_totals, profiler_steps

_NAMES_LISTED = 20


@dataclass
class Survey:
    result: Result
    devices: list[DeviceUse]
    calls: list[Call]


def survey(
    path: PathLike,
    range_name: str | None = None,
    kernel_pattern: re.Pattern[str] | None = None,
    call_bytes: int | None = None,
) -> list[Survey]:
    """One survey, or one a case if kbench recorded the trace."""
    trace = read_trace(path, brief=range_name is None)
    on_gpu = bool(trace.device_work)
    if not on_gpu and (launches := sum(map(is_launch, trace.api_calls))):
        raise BadInputError(
            f"{path} has {launches:,} kernel launches and no kernels: CUPTI failed, or was collecting counters "
            "instead; record it again with the profiler's default CUDA activity"
        )
    all_work = trace.device_work if on_gpu else attribute.host_kernels(trace)
    if not all_work:
        raise BadInputError(f"{path} holds no kernels and no torch operators: it is not a Kineto trace, or nothing ran")
    work = all_work
    if kernel_pattern:
        matching = {name for name in {event.name for event in all_work} if kernel_pattern.search(name)}
        if not matching:
            raise BadInputError(f"--kernel matches nothing in {path}; its kernels are:{_listed(all_work)}")
        work = [event for event in all_work if event.name in matching]
    recorded = {event.correlation for event in trace.device_work}
    chosen = replace(trace, device_work=work) if on_gpu else trace
    devices = device_uses(work, all_work, trace.device_names if on_gpu else None)
    totals = device_totals(trace, work, on_gpu)
    environment = Environment(device_name=", ".join(dict.fromkeys(device.name for device in devices if device.name)))

    surveys = []
    for name, ranges in _call_ranges(trace, range_name, path).items():
        if on_gpu:
            calls = attribute.device_calls(chosen, ranges)
        else:
            calls = attribute.host_calls(
                _operators_inside(trace, ranges, kernel_pattern) if range_name else work, ranges
            )
        if range_name and not any(call.work or call.doubtful_work for call in calls):
            raise BadInputError(f"--range: in {path}, {range_name!r} launched none of the kernels asked for")
        lost_counts = [sum(a.correlation not in recorded and is_launch(a) for a in call.api_calls) for call in calls]
        # A call that launched nothing, such as a last step that was cut off, must not pull the figures down.
        whole = [call for call, lost in zip(calls, lost_counts, strict=True) if call.work and not lost]
        whole = [call for call in whole if not call.doubtful_work]
        params: Params = {"file": Path(path).name, "range": name, "kernel": kernel_pattern and kernel_pattern.pattern}
        result = Result(
            name="trace",
            params={key: value for key, value in params.items() if value},
            metrics=totals | {"idle_us": sum(device.idle_us for device in devices)},
            samples={"kernel_time_us": [call.busy_ns / 1e3 for call in calls]},
            method=Method(timer="recorded"),
            warnings=_lost_kernels(lost_counts) + _doubtful_kernels(calls),
            environment=environment,
        )
        called = [event for call in whole for event in call.work]
        operator_of = attribute.launching_operators(trace, called or work) if on_gpu else {}
        result.kernels = kernel_totals(called or work, operator_of)
        _add_call_metrics(result, whole, call_bytes)
        surveys.append(Survey(result, devices, calls))
    return surveys


def _call_ranges(trace: Trace, range_name: str | None, path: PathLike) -> dict[str | None, list[Event]]:
    if range_name is not None:
        # A name such as ProfilerStep stands for all its numbered forms too.
        ranges = [e for e in trace.host_ranges if range_name in (e.name, e.name.rpartition("#")[0] or e.name)]
        if not ranges:
            annotations = [event for event in trace.host_ranges if event.cat == ANNOTATION]
            raise BadInputError(
                f"--range: {path} has no range {range_name!r}; it has:{_listed(annotations or trace.host_ranges)}"
            )
        return {range_name: ranges}
    if steps := profiler_steps(trace):
        return {None: steps}
    own_cases: dict[str | None, list[Event]] = {}
    for event in trace.host_ranges:
        if event.name.startswith(OWN_CALL_PREFIX):
            own_cases.setdefault(event.name, []).append(event)
    return own_cases or {None: []}


def _operators_inside(trace: Trace, ranges: Sequence[Event], pattern: re.Pattern[str] | None) -> list[Event]:
    """The outermost within `ranges`, which may themselves lie inside an operator."""
    ranges = attribute.outermost_ranges(ranges)
    index = attribute.RangeIndex(ranges)
    inside = [
        event
        for event in trace.host_ranges
        if (number := index.number_of(event)) is not None and event.end_ns <= ranges[number].end_ns
    ]
    operators = attribute.host_kernels(Trace(host_ranges=inside))
    return [operator for operator in operators if not pattern or pattern.search(operator.name)]


def _add_call_metrics(result: Result, calls: Sequence[Call], call_bytes: int | None) -> None:
    if calls:
        result.metrics["calls"] = len(calls)
    if calls and (time_us := median([call.busy_ns / 1e3 for call in calls])) > 0:
        result.metrics["kernel_time_us"] = time_us
        if call_bytes:
            result.metrics |= {"bytes": call_bytes, "bandwidth_gb_s": call_bytes / time_us / 1e3}
    elif call_bytes and not result.warnings:
        raise BadInputError(
            f"--bytes needs a call with kernel time, and {result.params['file']} has none: give --range"
        )


def _lost_kernels(lost_counts: Sequence[int]) -> list[Notice]:
    if not any(lost_counts):
        return []
    message = (
        f"{sum(lost_counts):,} launches in {sum(map(bool, lost_counts)):,} of {len(lost_counts):,} calls have "
        "no kernel in the trace, so those calls read too short, and are left out of the figures for a call; "
        "synchronise before the profiler stops"
    )
    return [Notice("lost_records", message)]


def _doubtful_kernels(calls: Sequence[Call]) -> list[Notice]:
    if not (count := sum(bool(call.doubtful_work) for call in calls)):
        return []
    message = (
        f"{count:,} of {len(calls):,} calls may have launched work that has no launch in the trace, and are left out "
        "of the figures for a call; Kineto misses some of the driver's launches: synchronise before and after each call"
    )
    return [Notice("unplaced_work", message)]


def _listed(events: Sequence[Event]) -> str:
    counts = Counter(short_kernel_name(event.name, width=100) for event in events)
    lines = [f"{name} ({count:,})" for name, count in counts.most_common(_NAMES_LISTED)]
    if len(counts) > _NAMES_LISTED:
        lines.append(f"and {len(counts) - _NAMES_LISTED:,} more")
    return "".join(f"\n  {plain(line)}" for line in lines) or " none"
