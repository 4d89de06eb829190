"""The one path behind the embedding commands: build, check each backend, measure, account for bytes."""

import contextlib
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from kbench.embeddings import synthetic
from kbench.embeddings.backends.choose import Factory, default_backends, factory_of
from kbench.embeddings.reference import find_error
from kbench.embeddings.requests import Request
from kbench.embeddings.tables import Tables, stored_bytes
from kbench.embeddings.traffic import Footprint, footprint
from kbench.embeddings.workload import Workload
from kbench.errors import BadInputError, describe
from kbench.results.result import Notice, Result
from kbench.results.units import bytes_text, percent_text
from kbench.timing.case import Case
from kbench.timing.choose import open_device
from kbench.timing.device import Device
from kbench.timing.peaks import peak_bandwidth_gb_s
from kbench.timing.session import export_trace, run_cases
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state

_LIVE_OUTPUTS = 3


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    workload: Workload
    settings: Settings
    backends: Sequence[str] = ()  # by default kbench, and FBGEMM where it is installed and can run
    more_backends: Sequence[str] = ()
    requests: Sequence[Request] | None = None  # replayed; by default they are drawn
    start_script: str | None = None
    end_script: str | None = None


@dataclass
class Prepared:
    """Backends that passed their check, and what is known before any is timed."""

    device: Device
    footprint: Footprint
    peak_gb_s: float | None
    cases: list[Case] = field(default_factory=list)
    failures: list[Result] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def run_benchmark(benchmark: Benchmark) -> list[Result]:
    with preserved_state(benchmark.settings.threads), torch.no_grad():
        prepared = prepare(benchmark)
        with scripts(benchmark, copies=1):
            return measure_prepared(prepared, prepared.cases, benchmark.settings) + prepared.failures


def check_runnable(benchmark: Benchmark, copies: int = 1) -> tuple[Device, dict[str, Factory]]:
    workload = benchmark.workload
    device = open_device(benchmark.settings.device)
    names = [*(benchmark.backends or default_backends(workload)), *benchmark.more_backends]
    factories = {name: factory_of(name, workload, device.torch_device) for name in names}
    _check_memory(workload, device, copies, table_copies=1 + len(factories.keys() - {"kbench"}))
    return device, factories


def prepare(benchmark: Benchmark, with_peak: bool = True) -> Prepared:
    workload = benchmark.workload
    device, factories = check_runnable(benchmark)
    # Measured first, so that its buffer is gone before the tables need the memory.
    most_touched = Footprint(
        0, _table_bytes(workload, device) + _request_bytes(workload) + workload.output_bytes
    )
    needs_peak = benchmark.settings.cache == "cold" or most_touched.is_out_of_cache(device.cache_bytes)
    peak_gb_s = (
        peak_bandwidth_gb_s(device) if with_peak and needs_peak and benchmark.settings.profile else None
    )

    tables = synthetic.make_tables(workload, device.torch_device)
    requests = list(benchmark.requests or synthetic.make_requests(workload))
    prepared = Prepared(device, footprint(workload, tables, requests), peak_gb_s)
    requests = [request.to(device.torch_device) for request in requests]
    for backend, factory in factories.items():
        params = {"backend": backend, **workload.params(), **benchmark.settings.params()}
        identity = {"name": benchmark.name, "params": params, "description": workload.describe()}
        try:
            kernel, inputs = _checked_kernel(factory, tables, workload, requests)
        except Exception as error:
            problem = str(error) if isinstance(error, _WrongOutputError) else f"it failed: {describe(error)}"
            if backend == "fbgemm" and not benchmark.backends and prepared.cases:
                prepared.notices.append(Notice("no_fbgemm", f"FBGEMM is left out, as {problem}"))
            else:
                prepared.failures.append(Result(**identity, error=problem, environment=device.environment()))
        else:
            prepared.cases.append(Case(**identity, fn=kernel, inputs=inputs, bytes=workload.fbgemm_bytes))
    return prepared


def measure_prepared(prepared: Prepared, cases: Sequence[Case], settings: Settings) -> list[Result]:
    measured = run_cases(cases, settings.on(prepared.device.torch_device)) if cases else []
    for entry in measured:
        _add_traffic(entry.result, prepared, settings)
        entry.result.warnings += prepared.notices
    export_trace(measured, settings)
    return [entry.result for entry in measured]


@contextlib.contextmanager
def scripts(benchmark: Benchmark, copies: int) -> Iterator[None]:
    """As in FBGEMM, the start script runs beside the measurement and the end script after it."""
    started = subprocess.Popen([benchmark.start_script, str(copies)]) if benchmark.start_script else None
    try:
        yield
    finally:
        if started:
            started.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                started.wait(timeout=10)
            started.kill()
    if benchmark.end_script:
        subprocess.run([benchmark.end_script, str(copies)], check=False)


class _WrongOutputError(Exception):
    pass


def _checked_kernel(
    factory: Factory, tables: Tables, workload: Workload, requests: Sequence[Request]
) -> tuple[Callable[..., torch.Tensor], list[tuple[object, ...]]]:
    kernel = factory(tables, workload.lookup)
    inputs = [
        tuple(kernel.prepare(*request) if hasattr(kernel, "prepare") else request) for request in requests
    ]
    # A second batch catches a kernel that keeps its first answer, or adds to it.
    for number in dict.fromkeys((0, len(requests) - 1)):
        if error := find_error(
            tables, workload.lookup, requests[number], kernel(*inputs[number]), seed=number
        ):
            raise _WrongOutputError(f"its output is wrong: {error}")
    return kernel, inputs


def _add_traffic(result: Result, prepared: Prepared, settings: Settings) -> None:
    touched, cache_bytes = prepared.footprint, prepared.device.cache_bytes
    result.metrics |= {"traffic_bytes": touched.traffic_bytes, "working_set_bytes": touched.working_set_bytes}
    if settings.cache == "warm":
        result.method["cache_state"] = touched.cache_state(cache_bytes)
    if result.kernel_time_us is None:
        return
    traffic_gb_s = result.metrics["traffic_gb_s"] = touched.traffic_bytes / result.kernel_time_us / 1e3
    flushes_all = settings.cache == "cold" and (settings.flush_bytes or prepared.device.flush_bytes) >= (
        cache_bytes or 0
    )
    if prepared.peak_gb_s and (flushes_all or touched.is_out_of_cache(cache_bytes)):
        share_pct = 100 * traffic_gb_s / prepared.peak_gb_s
        result.metrics |= {"peak_bandwidth_gb_s": prepared.peak_gb_s, "peak_share_pct": share_pct}
        if share_pct > 100:
            result.warnings.append(
                Notice(
                    "above_peak",
                    f"traffic reads {percent_text(share_pct)} of the memory peak, so a cache holds some of it: "
                    "try --cache cold, or larger tables",
                )
            )


def _table_bytes(workload: Workload, device: Device) -> int:
    remapping_bytes = 4 * sum(workload.num_embeddings) * workload.is_remapped
    return sum(stored_bytes(spec, device.is_asynchronous) for spec in workload.specs) + remapping_bytes


def _request_bytes(workload: Workload) -> int:
    return workload.batch_count * workload.request_bytes


def _check_memory(workload: Workload, device: Device, copies: int, table_copies: int) -> None:
    table_bytes = table_copies * _table_bytes(workload, device)
    batch_bytes = _request_bytes(workload) + _LIVE_OUTPUTS * workload.output_bytes
    needed_bytes, free_bytes = copies * (table_bytes + batch_bytes), device.free_memory_bytes()
    if needed_bytes <= free_bytes:
        return
    if table_bytes > batch_bytes:
        cure = "lower --num-embeddings(-list), --embedding-dim(-list) or the number of tables"
        cure += ", or name one --backend, since each keeps a copy" if table_copies > 1 else ""
    else:
        cure = "lower --batch-size, --bag-size(-list) or --batches"
    times = f", in each of {copies} copies," if copies > 1 else ""
    raise BadInputError(
        f"tables of {bytes_text(table_bytes)} and requests of {bytes_text(batch_bytes)}{times} need more than "
        f"the {bytes_text(free_bytes)} free on {device.torch_device}: {cure}"
    )
