"""The embedding benchmarks: one lineup of backends on the same tables and requests."""

import contextlib
import functools
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kbench.embeddings import synthetic
from kbench.embeddings.backends.choose import Factory, default_backends, factory_of, handicap_of
from kbench.embeddings.reference import find_error
from kbench.embeddings.settings import EmbeddingSettings
from kbench.embeddings.tables import stored_bytes
from kbench.embeddings.traffic import footprint
from kbench.embeddings.workload import Workload
from kbench.errors import BadInputError, describe
from kbench.families.family import Candidate, CandidateError, Family, Lineup
from kbench.results.result import Notice
from kbench.timing.case import Case
from kbench.timing.devices.choose import device_for, open_device
from kbench.timing.devices.device import Device
from kbench.timing.session import Measured
from kbench.timing.tracing import Timed
from kbench.units import bytes_text

_LIVE_OUTPUTS = 3


class BackendLineup(Lineup):
    def __init__(self, job: EmbeddingSettings) -> None:
        self.job, workload = job, job.workload
        self.device, factories = check_runnable(job)
        self._tables = synthetic.make_tables(workload, self.device.torch_device)
        requests = list(job.requests or synthetic.make_requests(workload))
        self._footprint = footprint(workload, self._tables, requests, self.device.memory_line_bytes)
        self._requests = [request.to(self.device.torch_device) for request in requests]
        self._peaks_gb_s: list[float] = []
        candidates = [self._candidate(backend, factory) for backend, factory in factories.items()]
        super().__init__(candidates, job.timing.on(self.device.torch_device), self.device.environment())

    def _candidate(self, backend: str, factory: Factory) -> Candidate:
        def left_out(problem: str) -> Notice:
            return Notice(f"no_{backend}", f"{backend} is left out, as {problem}")

        job = self.job
        return Candidate(
            name=job.name,
            params={"backend": Path(backend).name, **job.workload.params(), **job.timing.params()},
            description=job.workload.describe(),
            build=functools.partial(self._checked_kernel, factory),
            if_left_out=None if backend in (*job.backends, *job.more_backends) else left_out,
        )

    def _checked_kernel(self, factory: Factory) -> dict[str, Any]:
        lookup, requests = self.job.workload.lookup, self._requests
        try:
            kernel = factory(self._tables, lookup)
            inputs = [tuple(kernel.prepare(*r) if hasattr(kernel, "prepare") else r) for r in requests]
            # A second batch catches a kernel that keeps its first answer, and a repeat one that changes its inputs.
            for number in (0, len(requests) - 1, 0):
                if error := find_error(self._tables, lookup, requests[number], kernel(*inputs[number]), seed=number):
                    raise CandidateError(f"its output is wrong: {error}")
        except CandidateError:
            raise
        except Exception as error:
            raise CandidateError(f"it failed: {describe(error)}") from error
        return {"fn": kernel, "inputs": inputs, "bytes": self.job.workload.fbgemm_bytes, "may_overwrite_inputs": False}

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        with scripts(self.job, copies=1):
            if self._reads_memory():
                self._peaks_gb_s.append(self.device.peak_bandwidth_gb_s(self._tables.buffer))
            return super().measure(cases)

    def annotate(self, measured: Measured) -> None:
        if len(self._peaks_gb_s) == 1:  # again, since other tenants of a machine can hold it down for a while
            self._peaks_gb_s.append(self.device.peak_bandwidth_gb_s(self._tables.buffer))
        result = measured.result
        self._footprint.add_to(result, self.device.cache_bytes, max(self._peaks_gb_s, default=None))
        if handicap := handicap_of(str(result.params["backend"]), self.device.torch_device):
            result.warnings.append(handicap)

    def _reads_memory(self) -> bool:
        """Only then does a share of the memory peak mean anything."""
        settings, device = self.settings, self.device
        flushes_cache = settings.cache == "cold" and device.is_emptied_by(settings.flush_bytes or device.flush_bytes)
        return settings.profile and (flushes_cache or self._footprint.is_out_of_cache(device.cache_bytes))


class EmbeddingFamily(Family):
    def __init__(self, job: EmbeddingSettings) -> None:
        super().__init__(job.timing)
        self.job = job

    def lineups(self) -> Iterator[Lineup]:
        with torch.no_grad():
            yield BackendLineup(self.job)


def check_runnable(job: EmbeddingSettings, copies: int = 1) -> tuple[Device, dict[str, Factory]]:
    """Refuses, before any table is built, what the device or a backend cannot do."""
    device = device_for(job.timing)
    names = [*(job.backends or default_backends(job.workload)), *job.more_backends]
    factories = {name: factory_of(name, job.workload, device.torch_device) for name in names}
    _check_memory(job.workload, device, copies, table_copies=1 + len(factories.keys() - {"kbench"}))
    return device, factories


@contextlib.contextmanager
def scripts(job: EmbeddingSettings, copies: int) -> Iterator[None]:
    """As in FBGEMM, the start script runs beside the measurement and the end script after it."""
    started = subprocess.Popen([job.start_script, str(copies)]) if job.start_script else None
    try:
        yield
    finally:
        if started:
            started.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                started.wait(timeout=10)
            started.kill()
    if job.end_script:
        subprocess.run([job.end_script, str(copies)], check=False)


def _check_memory(workload: Workload, device: Device, copies: int, table_copies: int) -> None:
    remapping_bytes = 4 * sum(workload.num_embeddings) * workload.is_remapped
    row_bytes = sum(stored_bytes(spec, device.pads_rows) for spec in workload.specs)
    table_bytes = table_copies * row_bytes + (table_copies + 1) * remapping_bytes
    batch_bytes = workload.batch_count * workload.request_bytes + _LIVE_OUTPUTS * workload.output_bytes
    if workload.managed:  # both copies of the rows are then in the host's memory
        _check_fits(table_bytes, 0, open_device("cpu"), copies, table_copies=1)
        table_bytes = remapping_bytes
    _check_fits(table_bytes, batch_bytes, device, copies, table_copies)


def _check_fits(table_bytes: int, batch_bytes: int, device: Device, copies: int, table_copies: int) -> None:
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
