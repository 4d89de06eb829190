"""A measurement from start to end: first call, warmup, samples, results and trace."""

import dataclasses
import time
from collections.abc import Sequence

import torch

from kbench.errors import KbenchError
from kbench.report.results import row_labels
from kbench.results.result import TRACE_NOT_WRITTEN, Notice, Params, Result
from kbench.results.statistics import median
from kbench.timing import graphs, inductor, notices, profiler
from kbench.timing.case import Case
from kbench.timing.choose import open_device
from kbench.timing.device import Device
from kbench.timing.runner import Runner, cache_flusher
from kbench.timing.sampling import Sampler
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state, settle_allocator
from kbench.timing.summary import summarise
from kbench.timing.tally import Tally
from kbench.timing.warmup import WarmupLog, warm_up
from kbench.trace.write import Capture, Warmup, write_trace
from kbench.units import bytes_text

_CPU_ATTEMPTS = 3


@dataclasses.dataclass
class Measured:
    """One case's result, and what its trace needs."""

    result: Result
    runner: Runner
    warmup: WarmupLog
    sampler: Sampler

    @property
    def tally(self) -> Tally:
        return self.sampler.tallies[self.runner]


def measure_cases(cases: Sequence[Case], settings: Settings) -> list[Result]:
    measured = run_cases(cases, settings)
    export_trace(measured, settings)
    return [entry.result for entry in measured]


def run_cases(cases: Sequence[Case], settings: Settings) -> list[Measured]:
    """Measure `cases` in turns. The caller may add to the results, then passes them to `export_trace`."""
    if settings.profile:
        profiler.check_no_other_profiler()
    settle_allocator()
    named_device = open_device(settings.device) if settings.device else None
    with preserved_state(settings.threads), inductor.visible_kernels():
        first_calls_ms = [first_call_ms(case) for case in cases]
        device = named_device or _device_in_use(cases)
        measured = _measure_on(device, cases, settings)
        if not named_device and device.is_asynchronous and not settings.cuda_graph:
            # CUDA is in use in this process, but a case that launched nothing is CPU code.
            on_cpu = [number for number, entry in enumerate(measured) if _launched_nothing(entry)]
            if on_cpu:
                again = _measure_on(open_device("cpu"), [cases[number] for number in on_cpu], settings)
                for number, entry in zip(on_cpu, again, strict=True):
                    measured[number] = entry
    for entry, time_ms in zip(measured, first_calls_ms, strict=True):
        entry.result.metrics["first_call_ms"] = time_ms
    return measured


def export_trace(measured: Sequence[Measured], settings: Settings) -> None:
    if settings.trace is None or not measured:
        return
    results = [entry.result for entry in measured]
    label_of = dict(zip((entry.runner for entry in measured), row_labels(results)[1], strict=True))
    captures = [
        Capture(recording.content, {label_of[r]: calls for r, calls in recording.calls.items() if r in label_of})
        for sampler in dict.fromkeys(entry.sampler for entry in measured)
        for recording in sampler.recordings
    ]
    warmups = [Warmup(label_of[e.runner], e.warmup.start_unix_ns, e.warmup.end_unix_ns) for e in measured]
    try:
        write_trace(settings.trace, captures, warmups, results)
    except KbenchError as error:  # a full disk must not cost the user the figures too
        for result in results:
            result.warnings.append(
                Notice(TRACE_NOT_WRITTEN, f"the trace could not be written: {str(error).rpartition(': ')[2]}")
            )


def first_call_ms(case: Case) -> float:
    """One call, to take compilation and lazy set-up out of the way."""
    if case.setup:
        case.setup()
    _wait_for_gpu()
    start_s = time.perf_counter()
    case.fn(*case.inputs[0])
    _wait_for_gpu()
    return (time.perf_counter() - start_s) * 1e3


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _device_in_use(cases: Sequence[Case]) -> Device:
    if not torch.cuda.is_initialized():
        return open_device("cpu")
    arguments = (argument for case in cases for argument in case.inputs[0])
    return open_device(next((a.device for a in arguments if isinstance(a, torch.Tensor) and a.is_cuda), "cuda"))


def _launched_nothing(entry: Measured) -> bool:
    return bool(entry.tally.kernel_us) and not entry.tally.kernels


def _measure_on(device: Device, cases: Sequence[Case], settings: Settings) -> list[Measured]:
    if settings.cuda_graph:
        cases = [graphs.as_graph_replays(case, device) for case in cases]
    flush_bytes = (settings.flush_bytes or device.flush_bytes) if settings.cache == "cold" else 0
    flush = cache_flusher(device, flush_bytes) if flush_bytes else None
    method = _method(device, settings, flush_bytes)
    runners = [Runner(case, device, flush) for case in cases]
    warmups = [warm_up(runner, settings) for runner in runners]
    for _ in range(1 if device.is_asynchronous else _CPU_ATTEMPTS):
        sampler = Sampler(runners, device, settings)
        sampler.run()
        # A burst of outside load does this by chance; what the profiler does to a call, it does each time.
        if not any(tally.kernel_exceeds_wall for tally in sampler.tallies.values()):
            break
    method |= {"stopped_by": sampler.stopped_by, "captures": sampler.captures, "retries": sampler.retries}
    if sampler.clocks_mhz:
        method["clock_mhz"] = median(sampler.clocks_mhz)
    shared_notices = [notices.throttling(sampler.throttling), settings.cuda_graph and graphs.old_cuda_notice()]
    environment = device.environment()

    measured = []
    for runner, warmup in zip(runners, warmups, strict=True):
        tally = sampler.tallies[runner]
        withheld = notices.why_no_kernel_time(tally, device) if settings.profile else None
        result = summarise(runner.case, device, tally, warmup, withheld)
        result.method = method | result.method | {"inputs": len(runner.case.inputs)}
        result.warnings += [notice for notice in shared_notices if notice]
        result.environment = environment
        measured.append(Measured(result, runner, warmup, sampler))
    return measured


def _method(device: Device, settings: Settings, flush_bytes: int) -> Params:
    method: Params = {
        "timer": "kineto" if settings.profile else "wall",
        "cache": settings.cache,
        "cache_state": _cache_state(flush_bytes, device),
    }
    if device.is_asynchronous:
        method["cuda_graph"] = settings.cuda_graph
        method["profiler_attached_earlier"] = profiler.gpu_profiler_attached()
    return method


def _cache_state(flush_bytes: int, device: Device) -> str:
    if not flush_bytes:
        return "warm cache"
    if device.is_emptied_by(flush_bytes):
        return f"cold cache ({bytes_text(flush_bytes)} flush)"
    return f"partly flushed cache ({bytes_text(flush_bytes)} flush, cache {bytes_text(device.cache_bytes or 0)})"
