"""A measurement from start to end: first call, warmup, samples and results."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import torch

from kbench.results.method import Method
from kbench.results.result import Result
from kbench.timing import notices, profiler
from kbench.timing.case import Case
from kbench.timing.devices import graphs
from kbench.timing.devices.choose import open_device
from kbench.timing.devices.device import Device
from kbench.timing.first_call import FirstCall, first_call, is_still_finite
from kbench.timing.native.debuggers import with_events_on
from kbench.timing.reading import Reading
from kbench.timing.runner import Runner, cache_flusher
from kbench.timing.sampling import Sampler
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state
from kbench.timing.summary import summarise
from kbench.timing.tracing import CapturedCalls, Timed
from kbench.timing.tuning import without_tuning
from kbench.timing.warmup import warm_up
from kbench.torch_private import tensors_in
from kbench.units import bytes_text


@dataclasses.dataclass
class Measured(Timed):
    """With what a family needs to add to the result."""

    runner: Runner
    reading: Reading
    ignored_threads: Collection[int | str]


def run_cases(cases: Sequence[Case], settings: Settings) -> list[Measured]:
    """Measure `cases` in turns."""
    if not settings.profile:
        return _run_cases(cases, settings)
    profiler.check_no_other_profiler(settings.option("profile"))
    return with_events_on(functools.partial(_run_cases, cases, settings))


def _run_cases(cases: Sequence[Case], settings: Settings) -> list[Measured]:
    named_device = open_device(settings.device) if settings.device else None
    with preserved_state(settings.threads):
        begun = [(case, first_call(case)) for case in cases]
        device = named_device or _device_in_use(cases)
        measured = _measure_on(device, begun, settings)
        if not named_device and not device.runs_kernels_on_host and not settings.cuda_graph:
            # CUDA is in use in this process, but a case that launched nothing is CPU code.
            on_cpu = [number for number, entry in enumerate(measured) if _launched_nothing(entry)]
            again = _measure_on(open_device("cpu"), [begun[number] for number in on_cpu], settings) if on_cpu else []
            for number, entry in zip(on_cpu, again, strict=True):
                measured[number] = entry
    return measured


def _device_in_use(cases: Sequence[Case]) -> Device:
    if not torch.cuda.is_initialized():
        return open_device("cpu")
    tensors = tensors_in([case.inputs[0] for case in cases])
    return open_device(next((tensor.device for tensor in tensors if tensor.is_cuda), "cuda"))


def _launched_nothing(entry: Measured) -> bool:
    calls = entry.reading.tally.profiled
    return bool(calls) and not any(call.busy_ns for call in calls)


@without_tuning()
def _measure_on(device: Device, begun: Sequence[tuple[Case, FirstCall]], settings: Settings) -> list[Measured]:
    flush_bytes = (settings.flush_bytes or device.flush_bytes) if settings.cache == "cold" else 0
    flush = cache_flusher(device, flush_bytes) if flush_bytes else None
    method = _method(device, settings, flush_bytes)
    runners, warmups = [], []
    for case, first in begun:
        timed = graphs.as_graph_replays(case, first.backups, device, settings) if settings.cuda_graph else case
        runners.append(Runner(timed, device, flush, first.backups))
        warmups.append(warm_up(runners[-1], settings, first.time_ms))
    sampler = Sampler(runners, device, settings)
    sampler.run()
    method.stopped_by, method.captures, method.retries = sampler.stopped_by, sampler.captures, sampler.retries
    method = method.updated(sampler.throttle.method_fields())
    shared_notices = [notices.throttling(sampler.throttle.cause), device.unwatched_notice()]
    shared_notices.append(graphs.old_cuda_notice() if settings.cuda_graph else None)
    environment = device.environment()

    measured = []
    for (case, first), runner, warmup in zip(begun, runners, warmups, strict=True):
        reading, own_method = sampler.reading(runner), method.updated({"inputs": len(case.inputs)})
        own_method.tiling, own_method.yardsticks = first.tiling, reading.tally.yardsticks.medians() or None
        if is_still_finite(case, first, runner.last_finite_outputs):
            result = summarise(case, reading, warmup, own_method)
            result.metrics["first_call_ms"] = first.time_ms
            result.warnings = notices.notices_on(reading, device, settings, runner.period) + list(
                filter(None, shared_notices)
            )
        else:
            result = Result(name=case.name, params=case.params, description=case.description, method=own_method)
            result.error, result.warnings = notices.NOT_FINITE.message, [notices.NOT_FINITE]
        result.environment = environment
        captured = [
            CapturedCalls(made.content, made.calls[runner]) for made in sampler.recordings if runner in made.calls
        ]
        warmup_unix_ns = warmup.start_unix_ns, warmup.end_unix_ns
        measured.append(Measured(result, warmup_unix_ns, captured, runner, reading, sampler.ignored_threads))
    return measured


def _method(device: Device, settings: Settings, flush_bytes: int) -> Method:
    return Method(
        timer="kineto" if settings.profile else "wall",
        cache=settings.cache,
        cache_state=_cache_state(flush_bytes, device),
        cuda_graph=settings.cuda_graph if device.has_graphs else None,
        profiler_attached_earlier=profiler.gpu_profiler_attached() if device.profiler_slows_later_calls else None,
    )


def _cache_state(flush_bytes: int, device: Device) -> str:
    if not flush_bytes:
        return "warm cache"
    if device.is_emptied_by(flush_bytes):
        return f"cold cache ({bytes_text(flush_bytes)} flush)"
    return f"partly flushed cache ({bytes_text(flush_bytes)} flush, cache {bytes_text(device.cache_bytes or 0)})"
