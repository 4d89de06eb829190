"""A problem's reference and candidates, checked and then timed side by side."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kbench.families.check.assertions import asserts_a_range
from kbench.families.check.audit import Audit, DisqualifiedError
from kbench.families.check.buffers import BufferCheck
from kbench.families.check.flaws import drawn_inputs, flaws_of
from kbench.families.check.judge import Judge
from kbench.families.check.oracle import Oracle
from kbench.families.check.rehearsal import Rehearsal
from kbench.families.check.rotation import Rotation
from kbench.families.check.steps import Step
from kbench.families.check.tampering import Seal, precision_text
from kbench.families.check.trials import Trials
from kbench.families.check.values import input_tensors, is_dense, reseed
from kbench.families.check.variants import free_inputs, variants_of
from kbench.families.family import Candidate, CandidateError, Lineup
from kbench.families.memory import check_fits, check_outputs_fit
from kbench.families.problem import Problem
from kbench.families.rating import add_both_passes, add_speedup, batching_objection
from kbench.families.roofline import Roofline
from kbench.results.result import Notice, Params, Result
from kbench.timing.case import Arguments, Case
from kbench.timing.devices.choose import open_device
from kbench.timing.settings import Settings
from kbench.timing.tracing import NOT_RUN, Timed

_MOST_SLOTS = 8
_MOST_ROTATION_BYTES = 128 << 20

Identify = Callable[[str | None], tuple[str, Params]]  # a row's name and params; None stands for the reference


class CheckedLineup(Lineup):
    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        identify: Identify,
        step_of: Callable[[Callable[..., Any]], Step],
        slot_draws: Sequence[Callable[[], Arguments]] = (),
    ) -> None:
        self._problem, self._step_of = problem, step_of
        self._errors: dict[Audit, float | None] = {}
        self._own_notices: dict[Audit, list[Notice]] = {}
        reseed()
        sample = problem.draw()
        tensors = [tensor for tensor in input_tensors(sample).values() if is_dense(tensor)]
        input_bytes = sum(tensor.nbytes for tensor in tensors)
        device = open_device(settings.device or next((tensor.device for tensor in tensors), "cpu"))
        check_fits(input_bytes, device, held_bytes=input_bytes)
        # The first call of a round finds the caches as the check left them, so a round needs several to outvote it.
        draws = list(slot_draws) or [problem.draw]
        draws *= max(1, min(_MOST_SLOTS, _MOST_ROTATION_BYTES // max(1, input_bytes)) // len(draws))
        slot_count = len(draws)
        self._roofline = Roofline(problem, settings, _main_dtype(tensors), slot_count * input_bytes)
        may_vary = not (device.dies_on_assertion and asserts_a_range(step_of(problem.reference), sample))
        varied = self._inputs_to_vary(sample) if may_vary else []
        del sample, tensors

        check_room = functools.partial(check_outputs_fit, input_bytes, device=device)
        oracle = Oracle(step_of(problem.reference), problem.draw, check_room)
        self._notices = flaws_of(oracle, problem.draw) if may_vary else []
        self._buffers = BufferCheck(problem.reference, step_of(problem.reference), problem.draw)
        start_s = time.perf_counter()
        rotation = Rotation(draws, needs_fixed_addresses=settings.cuda_graph)
        self._draw_us = (time.perf_counter() - start_s) * 1e6 / slot_count
        variants = variants_of(varied, oracle.is_reduction)
        self._trials = Trials(Judge(oracle, problem.tolerance), rotation, Seal(), variants)
        self._rehearsal = Rehearsal(oracle, device.settling_us)
        candidates = [self._candidate(name, identify) for name in (None, *problem.candidates)]
        super().__init__(candidates, settings, device.environment())

    def _inputs_to_vary(self, sample: Arguments) -> list[str]:
        drawn = drawn_inputs(sample, self._problem.draw()) if self._problem.vary_inputs else []
        return [label for label in free_inputs(sample) if label in drawn]

    def _candidate(self, candidate: str | None, identify: Identify) -> Candidate:
        name, params = identify(candidate)
        return Candidate(name=name, params=params, build=functools.partial(self._build, candidate))

    def _build(self, candidate: str | None) -> dict[str, Any]:
        problem, rotation = self._problem, self._trials.rotation
        step = self._step_of(problem.reference if candidate is None else problem.candidates[candidate])
        audit = Audit(step, self._trials, self._rehearsal, self._draw_us, is_reference=candidate is None)
        try:
            if candidate is not None:
                self._errors[audit] = self._trials.run(step)
                if not self._trials.judge.oracle.random_labels:  # its statistics would differ by chance
                    self._own_notices[audit] = self._buffers.notices_for(problem.candidates[candidate], step)
        except CandidateError:
            rotation.discard()
            raise
        fields = step.case_fields(rotation)
        fields |= {name: audit.guarded(fields[name]) for name in ("fn", "setup") if fields[name]}
        fields["may_overwrite_inputs"] = bool(self._trials.judge.oracle.overwritten)
        return fields | {"referee": audit, "bytes": problem.bytes, "flops": problem.flops}

    def measure(self, cases: Sequence[Case]) -> Sequence[Timed]:
        audits = {case.referee: case for case in cases if isinstance(case.referee, Audit)}
        objections: dict[Audit, str] = {}
        timed = self._measure_those_that_stay_right(audits, objections)
        baseline = next((audit for audit in timed if audit.is_reference), None)
        reference = timed[baseline].result if baseline else None
        for audit, entry in timed.items():
            if entry.result.error:
                continue
            self._describe(entry.result, audit)
            objection = self._roofline.rate(entry.result, reference) or batching_objection(audit, baseline)
            if objection:
                objections[audit] = objection
            elif reference:
                add_speedup(entry.result, reference)
            if (forward_us := audit.forward_us()) is not None:
                add_both_passes(entry.result, forward_us, reference)
        return [
            self._failure(case, objections[audit]) if audit in objections else timed[audit]
            for audit, case in audits.items()
        ]

    def _measure_those_that_stay_right(
        self, cases: dict[Audit, Case], objections: dict[Audit, str]
    ) -> dict[Audit, Timed]:
        while left := [audit for audit in cases if audit not in objections]:
            for audit in left:
                audit.restart()
            try:
                timed = super().measure([cases[audit] for audit in left])
                self._trials.seal.verify()
                return dict(zip(left, timed, strict=True))
            except DisqualifiedError as error:
                objections[error.audit] = str(error)
            except CandidateError as error:  # after the last timed call, so it could be any row's doing
                objections |= dict.fromkeys(left, f"this function or one beside it is at fault: {error}")
            with contextlib.suppress(CandidateError):  # undoes any change that it made before it failed
                self._trials.seal.verify()
            self._trials.rotation.discard()
        return {}

    def _describe(self, result: Result, audit: Audit) -> None:
        result.method.timed_outputs_checked, result.method.precision = audit.checked_count, precision_text()
        result.warnings += self._notices + self._own_notices.get(audit, [])
        if (error := self._errors.get(audit)) is not None:
            result.metrics["relative_error"] = error

    def _failure(self, case: Case, message: str) -> Timed:
        return Timed(
            Result(name=case.name, params=case.params, error=message, environment=self.environment), NOT_RUN, []
        )


def _main_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype | None:
    """That of the largest floating-point input."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    return max(floats, key=torch.Tensor.numel).dtype if floats else None
