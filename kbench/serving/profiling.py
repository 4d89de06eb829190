"""A trace of the running pipeline, with its kernel table and the overlap of copies with compute."""

from collections.abc import Callable, Sequence

from torch.autograd.profiler import record_function

from kbench.errors import KbenchError
from kbench.results.result import Result
from kbench.serving.pipeline import COMPUTE, COPY_IN, COPY_OUT, RANGE_PREFIX, Pipeline
from kbench.timing import profiler
from kbench.timing.device import LostRecordsError
from kbench.timing.recording import ATTEMPTS
from kbench.trace.attribute import Call, cpu_calls, device_calls, launching_operators, union_ns
from kbench.trace.events import KERNEL, MEMCPY, Event, Trace, by_start
from kbench.trace.read import parse_trace
from kbench.trace.summarise import kernel_totals
from kbench.trace.write import Capture

_RUN_RANGE = "kbench pipeline"
_STAGE_OF_RANGE = {RANGE_PREFIX + stage: stage for stage in (COPY_IN, COMPUTE, COPY_OUT)}


def profile_pipeline(pipeline: Pipeline, send: Callable[[], object], count: int, result: Result) -> Capture:
    """Profiles `send`, which makes `count` requests, and adds their kernels to `result`."""
    content, trace, calls = _whole_capture(pipeline, send, count)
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
    return Capture(content, by_stage)


def overlap_pct(copies: Sequence[Event], kernels: Sequence[Event]) -> float:
    """The share of copying time in which a kernel ran too."""
    return 100 * (union_ns(copies) + union_ns(kernels) - union_ns([*copies, *kernels])) / union_ns(copies)


def _whole_capture(pipeline: Pipeline, send: Callable[[], object], count: int) -> tuple[bytes, Trace, list[Call]]:
    device = pipeline.device
    for attempt in range(ATTEMPTS):
        content = profiler.capture(device, lambda: _run(pipeline, send, attempt), all_threads=True)  # noqa: B023
        trace = parse_trace(content, "Kineto's capture")
        ranges = by_start(event for event in trace.host_ranges if event.name in _STAGE_OF_RANGE)
        try:
            if (recorded := sum(event.name == RANGE_PREFIX + COMPUTE for event in ranges)) != count:
                raise LostRecordsError(f"{recorded:,} of {count:,} requests were recorded")
            if not device.is_asynchronous:
                return content, trace, cpu_calls(trace, ranges)
            # The check for lost records takes calls that follow one another. These overlap, so it gets the whole run.
            device.calls_in(trace, [event for event in trace.host_ranges if event.name == _RUN_RANGE], [None])
            return content, trace, device_calls(trace, ranges)
        except LostRecordsError as error:
            problem = str(error)
    raise KbenchError(f"Kineto lost records in {ATTEMPTS} captures running: {problem}; leave out --profile")


def _run(pipeline: Pipeline, send: Callable[[], object], attempt: int) -> None:
    pipeline.device.pad_capture(attempt)
    pipeline.names_ranges = True
    try:
        with record_function(_RUN_RANGE):
            send()
    except BaseException:
        pipeline.close()  # the profiler must not stop under a thread that is recording
        raise
    finally:
        pipeline.names_ranges = False
    pipeline.device.pad_capture(attempt)
