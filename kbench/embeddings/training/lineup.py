"""The training benchmark: a forward and a backward row for each backend, whose steps are checked first."""

import functools
import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.inference import prepared
from kbench.embeddings.lineup import Calls, Phase, TableLineup
from kbench.embeddings.requests import Request
from kbench.embeddings.settings import EPS, LEARNING_RATE, EmbeddingSettings
from kbench.embeddings.traffic import backward_footprint, footprint
from kbench.embeddings.training.backends import trainer_factory_of
from kbench.embeddings.training.check import check_steps
from kbench.embeddings.training.optimizer import Optimizer
from kbench.embeddings.training.steps import BackwardCalls, with_own_weights
from kbench.results.result import Notice, Result
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.notices import NOT_FINITE
from kbench.timing.session import Measured
from kbench.timing.tracing import Timed

_IGNORES_STOC = Notice(
    "rounds_to_nearest", "it takes --stoc but rounds to the nearest, so it is not set against a backend that honours it"
)


class TrainingLineup(TableLineup):
    def __init__(self, job: EmbeddingSettings, device: Device) -> None:
        assert job.training
        self._optimizer = job.training.optimizer
        self._modules: dict[str, Any] = {}  # or the exception that each one raised
        self._rounding_to_nearest: set[str] = set()  # backends that ignore --stoc, as their rows name them
        super().__init__(job, device)

    def phases(self) -> list[Phase]:
        job, device = self.job, self.device
        batches = job.workload, self.tables, self.host_requests, device.memory_line_bytes
        state_row_bytes = [self._optimizer.state_bytes(spec) // spec.rows for spec in self.tables.specs]
        forward = footprint(*batches)
        backward = backward_footprint(forward, *batches, state_row_bytes)
        return [
            Phase({"phase": "forward"}, forward, device.peak_bandwidth_gb_s),
            Phase({"phase": "backward"}, backward, device.peak_update_gb_s, updates_rows=True),
        ]

    def checked_calls(self, backend: str, phase: Phase) -> Calls:
        """One module serves both phases, and a backend that is wrong in either gets no time in both."""
        if backend not in self._modules:
            try:
                self._modules[backend] = self._checked_module(backend)
            except Exception as error:
                self._modules[backend] = error
        if isinstance(module := self._modules[backend], Exception):
            raise module
        return functools.partial(self._backward_calls if phase.updates_rows else self._forward_calls, module)

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        timed = super().measure(cases)
        for result in (entry.result for entry in timed if entry.result.params["backend"] in self._rounding_to_nearest):
            result.params = {**result.params, "rounding": "nearest"}
            result.description = result.description.replace("stochastic rounding", "rounding to the nearest")
            result.warnings.append(_IGNORES_STOC)
        return timed

    def annotate(self, measured: Measured) -> None:
        super().annotate(measured)
        result = measured.result
        result.metrics["state_bytes"] = sum(map(self._optimizer.state_bytes, self.tables.specs))
        calls = measured.runner.case.fn
        if isinstance(calls, BackwardCalls) and not calls.rows_are_finite():
            measured.result = Result(name=result.name, params=result.params, description=result.description)
            measured.result.error, measured.result.environment = NOT_FINITE.message, result.environment

    def _checked_module(self, backend: str) -> Any:
        """Small steps vanish in rounding, where no update at all would pass. So larger ones are checked first."""
        asked = self._optimizer
        bolder = replace(asked, learning_rate=max(asked.learning_rate, LEARNING_RATE), eps=min(asked.eps, EPS))
        if bolder != asked:
            self._build_and_check(backend, bolder, tells_rounding=True)
            gc.collect()  # there may be no room for two copies of the tables
        return self._build_and_check(backend, asked, tells_rounding=bolder == asked)

    def _build_and_check(self, backend: str, optimizer: Optimizer, tells_rounding: bool) -> Any:
        factory = trainer_factory_of(backend, self.job, self.device.torch_device)
        module = factory(self.tables, self.job.workload.lookup, optimizer)
        # Later steps start from a state that is not zero, and from rows that earlier ones have changed.
        requests = [self.requests[number] for number in (0, -1, 0)]
        steps = requests, self._gradient(requests)
        if check_steps(module, self.tables, self.job, optimizer, *steps, tells_rounding).is_to_nearest:
            self._rounding_to_nearest.add(Path(backend).name)
        return module

    def _forward_calls(self, module: Any, requests: Sequence[Request]) -> dict[str, Any]:
        return {"fn": module, "inputs": [prepared(module, with_own_weights(own, self.job)) for own in requests]}

    def _backward_calls(self, module: Any, requests: Sequence[Request]) -> dict[str, Any]:
        calls = BackwardCalls(module, [with_own_weights(own, self.job) for own in requests], self._gradient(requests))
        # The timer is shown the indices so that it knows how many batches there are, and whether they differ in size.
        return {"fn": calls, "setup": calls.forward, "inputs": [(request.indices,) for request in requests]}

    def _gradient(self, requests: Sequence[Request]) -> torch.Tensor:
        """With rows enough for the largest output."""
        workload, lookup = self.job.workload, self.job.workload.lookup
        rows = workload.batch_size if lookup.is_pooled else max(len(request.indices) for request in requests)
        generator = torch.Generator().manual_seed(workload.seed % (1 << 63))
        values = torch.randn(rows, lookup.output_columns(workload.specs), generator=generator)
        return values.to(self.device.torch_device, getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype]))
