"""Latency and throughput of a model behind the pipeline."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kbench.errors import KbenchError
from kbench.families.family import Candidate, Family, Lineup
from kbench.llm.arrivals import arrival_times_s
from kbench.models.choose import load_model, model_params, reporting_failure
from kbench.models.model import Inputs, Model
from kbench.models.spec import ModelSpec
from kbench.results.environment import usable_cpu_count
from kbench.results.method import Method
from kbench.results.result import Notice, Params, Result
from kbench.results.statistics import median
from kbench.serving import lanes
from kbench.serving.agreement import outputs_agree
from kbench.serving.pipeline import Pipeline, pipeline_depth
from kbench.serving.profiling import add_kernels_alone, profile_pipeline
from kbench.serving.settings import MAX_REQUESTS, PipelineSettings
from kbench.serving.traffic import Traffic
from kbench.serving.utilisation import add_utilisation, sampling_utilisation
from kbench.timing.case import Case
from kbench.timing.devices.choose import open_device
from kbench.timing.devices.device import Device
from kbench.timing.first_call import first_call
from kbench.timing.settings import Settings
from kbench.timing.tracing import Timed
from kbench.timing.tuning import without_tuning
from kbench.torch_private import map_tensors, recording_compiled_kernels, tensors_in
from kbench.units import counted, significant, time_text

_USUAL_WORKERS = 4
_POOL_INPUTS, _POOL_BYTES = 8, 512 << 20
_PROFILED_REQUESTS = 50
_LAG_SHARE, _BACKLOG_SHARE = 0.1, 0.9


class PipelineFamily(Family):
    def __init__(self, spec: ModelSpec, load: PipelineSettings) -> None:
        super().__init__(Settings(device=load.device, threads=load.threads, trace=load.trace))
        self._spec, self._load = spec, load

    def lineups(self) -> Iterator[Lineup]:
        device = open_device(self._load.device)
        with torch.no_grad():
            model = load_model(self._spec, device.torch_device)
            yield _UnderLoad(self._spec, model, device, _with_defaults(self._load, device), self.settings)


class _UnderLoad(Lineup):
    """Times requests in flight, where the other families time one call after another."""

    def __init__(
        self, spec: ModelSpec, model: Model, device: Device, load: PipelineSettings, settings: Settings
    ) -> None:
        self._model, self._device, self._load = model, device, load
        self._activity = f"running {spec.name}"
        self._start_up_ms = {"load_ms": model.load_ms}
        params = model_params(spec, model) | _params(load)
        candidate = Candidate(name="pipeline", params=params, description=_describe(params), build=self._build)
        super().__init__([candidate], settings)

    def _build(self) -> dict[str, Any]:
        with reporting_failure(self._activity):
            pool = input_pool(self._model, self._device)
            predict: Callable[..., Any] = self._model.module
            if self._load.use_compile:
                for_trace = bool(self._load.trace)
                predict, self._start_up_ms["compile_ms"] = _compiled(self._model, self._device, for_trace)
        return {"fn": predict, "inputs": pool}

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        [case], load = cases, self._load
        assert load.num_workers
        with reporting_failure(self._activity), contextlib.ExitStack() as stack:
            pipeline = stack.enter_context(contextlib.closing(Pipeline(case.fn, self._device, load.num_workers)))
            start_unix_ns = time.time_ns()
            outputs_alone = self._warm_up(pipeline, case.inputs, stack)
            stack.enter_context(without_tuning())
            warmup_unix_ns = start_unix_ns, time.time_ns()
            with sampling_utilisation(self._device) as readings:
                traffic = _send(pipeline, case.inputs, load, load.num_iters)

            result = self._result(case, traffic, warmup_ms=(warmup_unix_ns[1] - start_unix_ns) / 1e6)
            under_load = traffic.first_inputs_outputs
            result.method.outputs_checked = _check_outputs(pipeline, case.inputs, outputs_alone, under_load)
            add_utilisation(result, self._device, readings)
            result.warnings += _notices(load, self._device, traffic)
            count = min(load.num_iters, _PROFILED_REQUESTS)
            send = functools.partial(_send, pipeline, case.inputs, load, count)
            captures = profile_pipeline(pipeline, send, count, result) if load.trace else []
            if load.trace and self._device.runs_kernels_on_host:
                add_kernels_alone(case, self.settings.on(self._device.torch_device), result)
            return [Timed(result, warmup_unix_ns, captures)]

    def _warm_up(self, pipeline: Pipeline, pool: Sequence[Inputs], stack: contextlib.ExitStack) -> Any:
        """Returns the outputs of the first request, which ran alone."""
        first = pipeline.start(lambda: pool[0])
        outputs_alone = map_tensors(torch.clone, first.value)
        self._start_up_ms["warmup_latency_ms"] = first.latency_ms
        if self._load.use_compile:
            # Dynamo compiles again for a state that the first calls changed; that too must happen on one thread.
            Traffic(pipeline, pool).closed_loop(1, 1)
            stack.enter_context(_refusing_to_compile())
        if self._load.warmup_ms:
            Traffic(pipeline, pool).closed_loop(pipeline.depth, MAX_REQUESTS, self._load.warmup_ms)
        return outputs_alone

    def _result(self, case: Case, traffic: Traffic, warmup_ms: float) -> Result:
        totals = {"start_up_ms": sum(self._start_up_ms.values()), "warmup_ms": warmup_ms}
        return Result(
            name=case.name,
            params=case.params,
            description=case.description,
            metrics=traffic.timings.metrics(self._model.batch_size) | self._start_up_ms | totals,
            samples=traffic.timings.samples(),
            method=Method(timer="stream events" if self._device.has_streams else "wall", inputs=len(case.inputs)),
            environment=self._device.environment(),
        )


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
    # Had nothing queued, the run would have ended one service time after its schedule did.
    schedule_s = next(itertools.islice(arrival_times_s(settings.rate_per_s, settings.arrivals), timings.requests, None))
    unqueued_s = schedule_s + (latency_ms - median(timings.samples_ms["queue"])) / 1e3
    if unqueued_s < _BACKLOG_SHARE * timings.duration_s:
        yield Notice(
            "backlog",
            f"the pipeline served {significant(timings.requests / timings.duration_s)} requests/s and fell behind, "
            "so latency grows with --num-iters; lower --rate",
        )
