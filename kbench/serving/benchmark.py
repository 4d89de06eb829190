"""Latency and throughput of a model behind the pipeline."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kbench.errors import KbenchError
from kbench.llm.arrivals import arrival_times_s
from kbench.models.load import load_model, model_params, reporting_failure
from kbench.models.model import Inputs, Model
from kbench.models.spec import ModelSpec
from kbench.results.environment import usable_cpu_count
from kbench.results.result import Notice, Params, Result
from kbench.results.statistics import median
from kbench.serving import lanes
from kbench.serving.agreement import outputs_agree
from kbench.serving.pipeline import Pipeline, pipeline_depth
from kbench.serving.profiling import profile_pipeline
from kbench.serving.settings import MAX_REQUESTS, PipelineSettings
from kbench.serving.traffic import Traffic
from kbench.serving.utilisation import add_utilisation, sampling_utilisation
from kbench.timing.case import Case
from kbench.timing.devices.choose import open_device
from kbench.timing.devices.device import Device
from kbench.timing.first_call import first_call
from kbench.timing.state import preserved_state, settle_allocator
from kbench.torch_private import map_tensors, recording_compiled_kernels, tensors_in
from kbench.trace.write import Warmup, write_trace
from kbench.units import counted, significant, time_text

_USUAL_WORKERS = 4
_POOL_INPUTS, _POOL_BYTES = 8, 512 << 20
_PROFILED_REQUESTS = 50
_LAG_SHARE, _BACKLOG_SHARE = 0.1, 0.9


def benchmark_pipeline(spec: ModelSpec, settings: PipelineSettings) -> Result:
    device = open_device(settings.device)
    settings = _with_defaults(settings, device)
    assert settings.num_workers
    settle_allocator()
    with preserved_state(settings.threads), torch.no_grad(), contextlib.ExitStack() as stack:
        model = load_model(spec, device.torch_device)
        stack.enter_context(reporting_failure(f"running {spec.name}"))
        pool = input_pool(model, device)
        start_up = {"load_ms": model.load_ms}
        predict: Callable[..., Any] = model.module
        if settings.use_compile:
            predict, start_up["compile_ms"] = _compiled(model, device, for_trace=bool(settings.trace))
        pipeline = stack.enter_context(contextlib.closing(Pipeline(predict, device, settings.num_workers)))

        warmup_start_unix_ns, warmup_start_s = time.time_ns(), time.perf_counter()
        first = pipeline.start(lambda: pool[0])
        outputs_alone = map_tensors(torch.clone, first.value)
        start_up["warmup_latency_ms"] = first.latency_ms
        if settings.use_compile:
            # Dynamo compiles again for a state that the first calls changed; that too must happen on one thread.
            Traffic(pipeline, pool).closed_loop(1, 1)
            stack.enter_context(_refusing_to_compile())
        if settings.warmup_ms:
            Traffic(pipeline, pool).closed_loop(pipeline.depth, MAX_REQUESTS, settings.warmup_ms)
        warmup = Warmup("pipeline", warmup_start_unix_ns, time.time_ns())
        warmup_ms = (time.perf_counter() - warmup_start_s) * 1e3

        with sampling_utilisation(device) as readings:
            traffic = _send(pipeline, pool, settings, settings.num_iters)

        params = model_params(spec, model) | _params(settings)
        result = Result(
            name="pipeline",
            params=params,
            description=_describe(params),
            metrics=traffic.timings.metrics(model.batch_size) | start_up,
            samples=traffic.timings.samples(),
            method={"timer": "stream events" if device.has_streams else "wall", "inputs": len(pool)},
            environment=device.environment(),
        )
        result.metrics |= {"start_up_ms": sum(start_up.values()), "warmup_ms": warmup_ms}
        result.method["outputs_checked"] = _check_outputs(pipeline, pool, outputs_alone, traffic.first_inputs_outputs)
        add_utilisation(result, device, readings)
        result.warnings += _notices(settings, device, traffic)
        if settings.trace:
            count = min(settings.num_iters, _PROFILED_REQUESTS)
            capture = profile_pipeline(pipeline, lambda: _send(pipeline, pool, settings, count), count, result)
            write_trace(settings.trace, [capture], [warmup], [result])
    return result


def input_pool(model: Model, device: Device) -> list[Inputs]:
    """Inputs on the host, ready to copy. Requests take them in turn."""
    first = model.inputs(0)
    input_bytes = sum(tensor.nbytes for tensor in tensors_in(first))
    count = min(max(_POOL_INPUTS, model.distinct_inputs), _POOL_BYTES // max(input_bytes, 1))
    drawn = itertools.chain([first], map(model.inputs, range(1, count)))
    return [lanes.pinned(inputs) if device.has_streams else inputs for inputs in drawn]


def _with_defaults(settings: PipelineSettings, device: Device) -> PipelineSettings:
    room = _USUAL_WORKERS if not device.runs_kernels_on_host else max(1, usable_cpu_count() // settings.threads)
    workers = settings.num_workers or min(_USUAL_WORKERS, room)
    is_closed_loop = not (settings.rate_per_s or settings.all_at_once)
    concurrency = min(settings.concurrency or pipeline_depth(device, workers), settings.num_iters)
    return replace(settings, num_workers=workers, concurrency=concurrency if is_closed_loop else None)


def _compiled(model: Model, device: Device, for_trace: bool) -> tuple[Callable[..., Any], float]:
    """torch.compile is lazy, so its time is that of the first call."""
    compiled, inputs = torch.compile(model.module), model.inputs(0, device.torch_device)
    with recording_compiled_kernels() if for_trace else contextlib.nullcontext():
        return compiled, first_call(Case(name="compile", fn=compiled, inputs=[inputs])).time_ms


@contextlib.contextmanager
def _refusing_to_compile() -> Iterator[None]:
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
        raise KbenchError(
            "the model needs compiling again after its warmup, which would be timed and is unsafe beside other "
            "workers; TORCH_LOGS=recompiles with `kbench model` shows why, or pass --no-compile"
        ) from error


def _send(pipeline: Pipeline, pool: Sequence[Inputs], settings: PipelineSettings, count: int) -> Traffic:
    traffic = Traffic(pipeline, pool)
    if settings.rate_per_s:
        return traffic.scheduled(arrival_times_s(settings.rate_per_s, settings.arrivals), count)
    if settings.concurrency:
        return traffic.closed_loop(settings.concurrency, count)
    return traffic.scheduled(itertools.repeat(0), count)


def _check_outputs(pipeline: Pipeline, pool: Sequence[Inputs], alone: Any, under_load: Any) -> bool:
    """False for a model that gives no tensor, or whose outputs vary even when no calls overlap."""
    if outputs_agree(alone, under_load):
        return bool(tensors_in(alone))
    if pipeline.depth == 1:
        return False
    if not outputs_agree(alone, Traffic(pipeline, pool).closed_loop(1, 1).first_inputs_outputs):
        return False
    raise KbenchError(
        "the model gave other outputs under load than alone, so calls that overlap share state; "
        "mend that, or pass --num-workers 1 --concurrency 1"
    )


def _params(settings: PipelineSettings) -> Params:
    params: Params = {"compile": settings.use_compile, "num_workers": settings.num_workers}
    if settings.rate_per_s:
        params |= {"load": "paced", "rate_per_s": settings.rate_per_s, "arrivals": settings.arrivals}
    elif settings.all_at_once:  # latency is then mostly a place in the queue, and grows with its length
        params |= {"load": "all at once", "num_iters": settings.num_iters}
    else:
        params |= {"load": "closed loop", "concurrency": settings.concurrency}
    return params | ({"threads": settings.threads} if settings.threads != 1 else {})


def _describe(params: dict[str, Any]) -> str:
    wording = {"model": "{}", "batch_size": "batch {:,}", "sequence_length": "{:,} tokens", "dtype": "{}"}
    wording |= {"compile": "compiled", "num_workers": counted(params["num_workers"], "worker"), "load": "{}"}
    wording |= {"concurrency": "concurrency {:,}", "rate_per_s": "{:,g} requests/s", "arrivals": "{}"}
    return ", ".join(text.format(params[name]) for name, text in wording.items() if params.get(name))


def _notices(settings: PipelineSettings, device: Device, traffic: Traffic) -> Iterator[Notice]:
    busy_workers = min(settings.num_workers or 1, settings.concurrency or settings.num_iters)
    if device.runs_kernels_on_host and busy_workers * settings.threads > usable_cpu_count():
        yield Notice(
            "oversubscribed",
            f"{busy_workers * settings.threads} threads share {counted(usable_cpu_count(), 'core')}, so compute "
            "includes waiting for one; lower --num-workers or --threads",
        )
    if not settings.rate_per_s:
        return
    timings = traffic.timings
    latency_ms, lag_ms = median(timings.samples_ms["latency"]), median(traffic.send_lags_ms)
    if lag_ms > _LAG_SHARE * latency_ms:
        yield Notice("late_sends", f"requests left {time_text(lag_ms * 1e3)} after they were due; queue includes that")
    schedule_s = next(itertools.islice(arrival_times_s(settings.rate_per_s, settings.arrivals), timings.requests, None))
    unqueued_s = schedule_s + (latency_ms - median(timings.samples_ms["queue"])) / 1e3
    if unqueued_s < _BACKLOG_SHARE * timings.duration_s:
        yield Notice(
            "backlog",
            f"the pipeline served {significant(timings.requests / timings.duration_s)} requests/s and fell behind, "
            "so latency grows with --num-iters; lower --rate",
        )
