"""The variants of a model, timed side by side."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kbench.compare.variants import add_speedups, baseline_of, is_same_size
from kbench.errors import BadInputError, KbenchError
from kbench.families.family import Candidate, CandidateError, Family, Lineup
from kbench.models.choose import load_models, reporting_failure
from kbench.models.outputs import add_difference
from kbench.models.peaks import Peaks
from kbench.models.spec import TRAIN, Variant
from kbench.models.training import Update
from kbench.models.variant import VariantRun
from kbench.report.models import variant_labels
from kbench.results.result import Result
from kbench.timing.case import Case
from kbench.timing.devices.choose import device_for
from kbench.timing.devices.device import Device
from kbench.timing.session import Measured
from kbench.timing.settings import Settings
from kbench.timing.tracing import Timed
from kbench.torch_private import allowing_compilations


class ModelFamily(Family):
    def __init__(self, variants: Sequence[Variant], settings: Settings) -> None:
        super().__init__(settings)
        self._variants = variants

    def lineups(self) -> Iterator[Lineup]:
        """All sizes share one lineup: on a GPU, any wall time taken after the first capture would be too long."""
        device, name = device_for(self.settings), self._variants[0].spec.name
        models = load_models((variant.spec for variant in self._variants), device.torch_device)
        updates: dict[torch.nn.Module, Update] = {}
        runs = []
        for variant in self._variants:
            model = models[variant.spec]
            if variant.spec.mode == TRAIN and model.inner not in updates:
                with reporting_failure(f"making the optimizer of {name}"):
                    updates[model.inner] = Update(model.inner, variant.spec, self.settings.cuda_graph)
            runs.append(VariantRun(variant, model, updates.get(model.inner), device, self.settings))
        compiled_count = sum(variant.use_compile for variant in self._variants)
        with torch.no_grad(), allowing_compilations(compiled_count) if compiled_count else contextlib.nullcontext():
            yield _Variants(name, runs, device, self.settings)

    def row_labels(self, results: Sequence[Result]) -> Sequence[str]:
        return variant_labels(results) if len(results) > 1 else ()


class _Variants(Lineup):
    def __init__(self, name: str, runs: Sequence[VariantRun], device: Device, settings: Settings) -> None:
        self._activity, self._runs, self._peaks = f"running {name}", runs, Peaks(device, settings)
        candidates = [
            Candidate(
                name="model", params=run.params, description=run.description, build=functools.partial(self._build, run)
            )
            for run in runs
        ]
        super().__init__(candidates, settings.on(device.torch_device), device.environment())

    def _build(self, run: VariantRun) -> dict[str, Any]:
        has_rivals = len(self._runs) > 1
        try:
            with reporting_failure(self._activity):
                return run.build(has_rivals)
        except KbenchError as error:
            if has_rivals and not isinstance(error, BadInputError):
                raise CandidateError(str(error)) from error
            raise

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        self._cases = cases
        with reporting_failure(self._activity):
            timed = super().measure(cases)
        results = [entry.result for entry in timed]
        for result in results:
            if baseline := baseline_of(result, results):
                add_speedups(result, baseline)
                if is_same_size(result, baseline):
                    add_difference(result, self._run_of(result).outputs, self._run_of(baseline).outputs)
        return timed

    def annotate(self, measured: Measured) -> None:
        run = self._run_of(measured.result)
        run.add_rates(measured.result)
        if self.settings.profile:
            run.add_anatomy(measured, next(case for case in self._cases if case.params == run.params), self._peaks)

    def _run_of(self, result: Result) -> VariantRun:
        return next(run for run in self._runs if run.params == result.params)
