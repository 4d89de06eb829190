"""The one path behind the embedding commands: build, check each backend, measure, account for bytes."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kbench.embeddings import synthetic
from kbench.embeddings.backends.choose import Factory, default_backends, factory_of, handicap_of
from kbench.embeddings.reference import find_error
from kbench.embeddings.requests import Request
from kbench.embeddings.tables import Tables, stored_bytes
from kbench.embeddings.traffic import Footprint, footprint
from kbench.embeddings.workload import Workload
from kbench.errors import BadInputError, describe
from kbench.results.result import Notice, Result
from kbench.timing.case import Case
from kbench.timing.devices.choose import device_for
from kbench.timing.devices.device import Device
from kbench.timing.session import export_trace, run_cases
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state
from kbench.units import bytes_text

_LIVE_OUTPUTS = 3


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    workload: Workload
    settings: Settings
    backends: Sequence[str] = ()  # by default kbench, and FBGEMM or else torch
    more_backends: Sequence[str] = ()
    requests: Sequence[Request] | None = None  # replayed; by default they are drawn
    start_script: str | None = None
    end_script: str | None = None


@dataclass
class Prepared:
    """Backends that passed their check, and what is known before any is timed."""

    device: Device
    tables: Tables
    footprint: Footprint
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
    device = device_for(benchmark.settings)
    names = [*(benchmark.backends or default_backends(workload)), *benchmark.more_backends]
    factories = {name: factory_of(name, workload, device.torch_device) for name in names}
    _check_memory(workload, device, copies, table_copies=1 + len(factories.keys() - {"kbench"}))
    return device, factories


def prepare(benchmark: Benchmark) -> Prepared:
    workload = benchmark.workload
    device, factories = check_runnable(benchmark)
    tables = synthetic.make_tables(workload, device.torch_device)
    requests = list(benchmark.requests or synthetic.make_requests(workload))
    prepared = Prepared(device, tables, footprint(workload, tables, requests))
    requests = [request.to(device.torch_device) for request in requests]
    for backend, factory in factories.items():
        params = {"backend": Path(backend).name, **workload.params(), **benchmark.settings.params()}
        identity: dict[str, Any] = {"name": benchmark.name, "params": params, "description": workload.describe()}
        try:
            kernel, inputs = _checked_kernel(factory, tables, workload, requests)
        except Exception as error:
            problem = str(error) if isinstance(error, _WrongOutputError) else f"it failed: {describe(error)}"
            if backend not in (*benchmark.backends, *benchmark.more_backends) and prepared.cases:
                prepared.notices.append(Notice(f"no_{backend}", f"{backend} is left out, as {problem}"))
            else:
                prepared.failures.append(Result(**identity, error=problem, environment=device.environment()))
        else:
            prepared.cases.append(Case(**identity, fn=kernel, inputs=inputs, bytes=workload.fbgemm_bytes))
    return prepared


def measure_prepared(prepared: Prepared, cases: Sequence[Case], settings: Settings, alone: bool = True) -> list[Result]:
    """A process that is not `alone` on its device cannot measure that device's peak."""
    device = prepared.device
    flushes_cache = settings.cache == "cold" and device.is_emptied_by(settings.flush_bytes or device.flush_bytes)
    needs_peak = (
        alone and settings.profile and (flushes_cache or prepared.footprint.is_out_of_cache(device.cache_bytes))
    )
    measure_peak = functools.partial(device.peak_bandwidth_gb_s, prepared.tables.buffer)
    peak_gb_s = measure_peak() if needs_peak else None
    measured = run_cases(cases, settings.on(device.torch_device)) if cases else []
    if peak_gb_s:  # again, since other tenants of a machine can hold it down for a while
        peak_gb_s = max(peak_gb_s, measure_peak())
    for entry in measured:
        if entry.result.error:
            continue
        prepared.footprint.add_to(entry.result, device.cache_bytes, peak_gb_s)
        entry.result.warnings += prepared.notices
        if handicap := handicap_of(str(entry.result.params["backend"]), device.torch_device):
            entry.result.warnings.append(handicap)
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
    inputs = [tuple(kernel.prepare(*request) if hasattr(kernel, "prepare") else request) for request in requests]
    # A second batch catches a kernel that keeps its first answer, and a repeat one that changes its inputs.
    for number in (0, len(requests) - 1, 0):
        if error := find_error(tables, workload.lookup, requests[number], kernel(*inputs[number]), seed=number):
            raise _WrongOutputError(f"its output is wrong: {error}")
    return kernel, inputs


def _check_memory(workload: Workload, device: Device, copies: int, table_copies: int) -> None:
    remapping_bytes = 4 * sum(workload.num_embeddings) * workload.is_remapped
    row_bytes = sum(stored_bytes(spec, device.pads_rows) for spec in workload.specs)
    table_bytes = table_copies * row_bytes + (table_copies + 1) * remapping_bytes
    batch_bytes = workload.batch_count * workload.request_bytes + _LIVE_OUTPUTS * workload.output_bytes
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
