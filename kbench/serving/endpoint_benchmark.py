"""The benchmark route: dummy requests through an endpoint's own queue, batcher and pipeline."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.families.functions import measure
from kbench.results.method import Method
from kbench.results.result import Notice, Params, Result
from kbench.serving import lanes
from kbench.serving.endpoint import Endpoint, Served
from kbench.serving.limits import MAX_BENCHMARK_REQUESTS
from kbench.serving.schemas import BenchmarkRequest
from kbench.serving.timings import Timings
from kbench.serving.utilisation import add_utilisation, sampling_utilisation
from kbench.timing import profiler
from kbench.units import counted

_POOL_REQUESTS = 4
_PROFILE_MS, _MOST_PROFILED_CALLS = 100, 10
_DEEPSPARSE_NAMES = {"latency": "total_inference", "compute": "engine_forward"}


@dataclass
class EndpointRun:
    params: Params
    pool: list[Any]
    rows: int
    timings: Timings = field(default_factory=Timings)
    inferences: list[dict[str, list[float]]] = field(default_factory=list)
    readings: list[float | None] = field(default_factory=list)
    output_tokens: int = 0
    other_requests: int = 0
    warmup_ms: float = 0.0
    after_profiler: bool = field(default_factory=profiler.gpu_profiler_attached)

    def add(self, served: Served) -> None:
        self.timings.add(served.sent_ns, served.done_ns, served.times_ms)
        self.timings.add_steps(served.work.steps_ms)
        self.output_tokens += sum(len(row.tokens) for row in getattr(served.work, "sequences", ()))
        series = {stage: [time_ms] for stage, time_ms in served.times_ms.items()} | served.work.steps_ms
        self.inferences.append(
            {_DEEPSPARSE_NAMES.get(stage, stage): [ms / 1e3 for ms in times_ms] for stage, times_ms in series.items()}
        )


async def time_endpoint(endpoint: Endpoint, options: BenchmarkRequest, endpoints: Sequence[Endpoint]) -> EndpointRun:
    run, _ = await endpoint.aside(_planned, endpoint, options)
    start_s = time.perf_counter()
    if options.warmup_time:
        await _keep_streams_busy(endpoint, run, options.num_streams, options.warmup_time, lambda _: None)
    run.warmup_ms = (time.perf_counter() - start_s) * 1e3
    finished_before = sum(other.admitted - other.in_progress for other in endpoints)
    with sampling_utilisation(endpoint.pipeline.device) as run.readings:
        await _keep_streams_busy(endpoint, run, options.num_streams, options.seconds_to_run, run.add)
    run.other_requests = sum(other.admitted for other in endpoints) - finished_before
    return run


def deepsparse_reply(run: EndpointRun, options: BenchmarkRequest) -> list[Any]:
    return [run.inferences, run.timings.duration_s, options.num_streams]


async def kbench_result(endpoint: Endpoint, run: EndpointRun, endpoints: Sequence[Endpoint]) -> Result:
    device = endpoint.pipeline.device
    result = Result(
        name="serve",
        params=run.params,
        metrics={**run.timings.metrics(run.rows), "warmup_ms": run.warmup_ms},
        samples=run.timings.samples(),
        method=Method(timer="stream events" if device.has_streams else "wall", inputs=len(run.pool)),
        environment=(await endpoint.aside(device.environment))[0],
    )
    if device.profiler_slows_later_calls:
        result.method.profiler_attached_earlier = run.after_profiler
    if run.output_tokens:
        result.metrics["output_tokens_per_s"] = run.output_tokens / run.timings.duration_s
    add_utilisation(result, device, run.readings)
    if run.other_requests:
        message = f"the server took {counted(run.other_requests, 'other request')} meanwhile, which slowed these"
        result.warnings.append(Notice("other_traffic", f"{message}; run it again when the server is idle"))
    # Other requests' kernels would be counted as this one's, so they wait.
    async with contextlib.AsyncExitStack() as stack:
        for other in endpoints:
            await stack.enter_async_context(other.batcher.paused())
        profiling = asyncio.ensure_future(endpoint.aside(_add_kernels, endpoint, run, result))
        try:
            await asyncio.shield(profiling)
        finally:
            await asyncio.wait([profiling])  # a thread cannot be cancelled, and Kineto allows one run at a time
    return result


def _planned(endpoint: Endpoint, options: BenchmarkRequest) -> EndpointRun:
    task = endpoint.task
    params = task.benchmark_params(options)
    pool = [task.dummy_request(options, seed) for seed in range(_POOL_REQUESTS)]
    try:
        rows = [task.prepare(request).rows for request in pool][-1]
    except BadInputError as error:
        raise BadInputError(f"gen_sequence_length, batch_size or input_schema_kwargs is too large: {error}") from error
    served_by: Params = {"num_workers": endpoint.pipeline.num_workers, "max_batch_size": endpoint.config.batch_size}
    served_by |= {"threads": torch.get_num_threads()} if torch.get_num_threads() != 1 else {}
    params = {"task": endpoint.config.task, **task.params, "batch_size": rows, **served_by, **params}
    return EndpointRun(params | {"num_streams": options.num_streams}, pool, rows)


async def _keep_streams_busy(
    endpoint: Endpoint, run: EndpointRun, num_streams: int, duration_s: float, record: Callable[[Served], None]
) -> None:
    """Each stream sends a request at least, and another as soon as it has the reply."""
    numbers, deadline_s = itertools.count(), time.perf_counter() + duration_s

    async def stream() -> None:
        while (number := next(numbers)) < MAX_BENCHMARK_REQUESTS:
            record(await endpoint.serve(run.pool[number % len(run.pool)]))
            if time.perf_counter() >= deadline_s:
                return

    try:
        async with asyncio.TaskGroup() as streams:
            for _ in range(num_streams):
                streams.create_task(stream())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _add_kernels(endpoint: Endpoint, run: EndpointRun, result: Result) -> None:
    """One request's compute, alone and after the timed run, since the profiler slows what it watches."""
    task, device = endpoint.task, endpoint.pipeline.device
    inputs: Any = ()
    cuts: Params = {}

    def prepare() -> None:
        nonlocal inputs
        work = task.prepare(run.pool[0])
        cuts.update(task.for_profile(work))
        inputs = lanes.copied(task.collate([work]), device.torch_device)

    calls = max(1, min(_MOST_PROFILED_CALLS, int(_PROFILE_MS / result.metrics["compute_ms"])))
    with torch.no_grad():
        profiled = measure(
            lambda: task.predict(*inputs), setup=prepare, iters=calls, warmup_runs=1, device=str(device.torch_device)
        )
    result.kernels = profiled.kernels
    result.metrics["calls"] = profiled.metrics["calls"]
    if profiled.kernel_time_us is None:
        result.warnings += profiled.warnings
    elif not cuts:  # a shortened request's time would mislead
        result.metrics["kernel_time_us"] = profiled.kernel_time_us
    result.method = result.method.updated(cuts)
