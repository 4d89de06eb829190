"""A trace of the running pipeline, with its kernel table and the overlap of copies with compute."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch.autograd.profiler import record_function

from kbench.results.result import Result
from kbench.serving.pipeline import COMPUTE, COPY_IN, COPY_OUT, RANGE_PREFIX, Pipeline
from kbench.timing.case import Case
from kbench.timing.devices.device import Device, LostRecordsError
from kbench.timing.recording import capture_whole
from kbench.timing.session import run_cases
from kbench.timing.settings import Settings
from kbench.timing.tracing import CapturedCalls
from kbench.trace.attribute import Call, cpu_calls, device_calls, launching_operators, union_ns
from kbench.trace.events import KERNEL, MEMCPY, Event, Trace, by_start
from kbench.trace.summarise import kernel_totals

_RUN_RANGE = "kbench pipeline"
_STAGE_OF_RANGE = {RANGE_PREFIX + stage: stage for stage in (COPY_IN, COMPUTE, COPY_OUT)}


def profile_pipeline(pipeline: Pipeline, send: Callable[[], object], count: int, result: Result) -> list[CapturedCalls]:
    """Profiles `send`, which makes `count` requests, and adds their kernels to `result` as they were recorded."""
    run, find_calls = partial(_run, pipeline, send), partial(_stage_calls, pipeline.device, count)
    recording = capture_whole(pipeline.device, run, find_calls, "leave out --profile", all_threads=True)
    trace, calls = recording.trace, recording.calls
    computes = [call for call in calls if call.range.name == RANGE_PREFIX + COMPUTE]
    work = [event for call in computes for event in call.work]
    result.kernels = kernel_totals(work, launching_operators(trace, work))
    result.metrics["calls"] = count
    copies = [e for call in calls if call.range.name != RANGE_PREFIX + COMPUTE for e in call.work if e.cat == MEMCPY]
    if union_ns(copies):
        result.metrics["copy_overlap_pct"] = overlap_pct(copies, [event for event in work if event.cat == KERNEL])
    by_stage: dict[str, list[Call]] = {}
    for call in calls:
        by_stage.setdefault(_STAGE_OF_RANGE[call.range.name], []).append(call)
    return [CapturedCalls(recording.content, own, stage) for stage, own in by_stage.items()]


def add_kernels_alone(case: Case, settings: Settings, result: Result) -> None:
    """Replaces the kernels of `result` with those that the timer finds in calls that run one at a time.

    Recording slows the kernels of the host. Only the timer can take that cost off, since it needs like calls with and
    without the profiler, and under load no two are alike.
    """
    [measured] = run_cases([case], replace(settings, trace=None))
    alone = measured.result
    result.kernels = alone.kernels
    if alone.kernels:
        result.metrics["calls"] = alone.metrics["calls"]
        result.method.event_cost_ns = alone.method.event_cost_ns
    else:
        result.warnings += alone.warnings


def overlap_pct(copies: Sequence[Event], kernels: Sequence[Event]) -> float:
    """The share of copying time in which a kernel ran too."""
    return 100 * (union_ns(copies) + union_ns(kernels) - union_ns([*copies, *kernels])) / union_ns(copies)


def _stage_calls(device: Device, count: int, trace: Trace) -> list[Call]:
    ranges = by_start(event for event in trace.host_ranges if event.name in _STAGE_OF_RANGE)
    if (recorded := sum(event.name == RANGE_PREFIX + COMPUTE for event in ranges)) != count:
        raise LostRecordsError(f"{recorded:,} of {count:,} requests were recorded")
    if device.runs_kernels_on_host:
        return cpu_calls(trace, ranges)
    # The check for lost records takes calls that follow one another. These overlap, so it gets the whole run.
    device.calls_in(trace, [event for event in trace.host_ranges if event.name == _RUN_RANGE], [None])
    return device_calls(trace, ranges)


def _run(pipeline: Pipeline, send: Callable[[], object]) -> None:
    pipeline.names_ranges = True
    try:
        with record_function(_RUN_RANGE):
            send()
    except BaseException:
        pipeline.close()  # the profiler must not stop under a thread that is recording
        raise
    finally:
        pipeline.names_ranges = False
