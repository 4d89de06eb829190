"""Compares one call of a candidate with the reference."""

from collections import defaultdict
from typing import Any

import torch

from kbench.families.check.chance import objections_by_chance
from kbench.families.check.distance import distance, is_exact
from kbench.families.check.oracle import Oracle, views_of_inputs
from kbench.families.check.steps import Step
from kbench.families.check.tolerance import GROSS_ERROR, ErrorLimits, objection_given_float64
from kbench.families.check.values import Named, input_tensors, is_identical, readable, subclass_of
from kbench.families.check.variants import InputChange
from kbench.families.family import CandidateError
from kbench.timing.case import Arguments

_PLAIN_VALUES = (str, bytes, type(None), torch.dtype, torch.device)


class Judge:
    """Each method raises CandidateError for what it finds wrong."""

    def __init__(self, oracle: Oracle, tolerance: float | None) -> None:
        self.oracle, self._tolerance = oracle, tolerance
        self._float64_limits: defaultdict[str, list[ErrorLimits]] = defaultdict(list)

    def observe(self, step: Step, returned: Any, used: Arguments) -> Named:
        """Copies a call's outputs at once, so that work which goes on after it returns does not count."""
        outputs = step.named(returned)
        for label, leaf in outputs.items():
            if (subclass := subclass_of(leaf)) and subclass is not self.oracle.subclasses.get(label):
                raise CandidateError(f"{label} is a {subclass.__name__}, which could put off its work: return a tensor")
        written = outputs | self.oracle.overwritten_in(used)
        seen = {label: readable(leaf, copies=True) for label, leaf in written.items()}
        if views := views_of_inputs(outputs, used) - self.oracle.views:
            raise CandidateError(f"{min(views)} shares its memory with an input, and the reference's does not")
        return seen

    def check_inputs_kept(self, used: Arguments, original: Arguments) -> None:
        now = input_tensors(used)
        for label, tensor in input_tensors(original).items():
            if label not in self.oracle.overwritten and not is_identical(now.get(label), tensor):
                raise CandidateError(f"it overwrote {label}, which the reference leaves alone")

    def error_of(
        self,
        actual: Named,
        expected: Named,
        arguments: Arguments,
        seed: int | None = None,
        variant: InputChange | None = None,
    ) -> float | None:
        """The worst error, relative to the scale; None if all outputs are random and only plausible.

        `variant` is what was done to the arguments that the problem drew.
        """
        _check_forms(actual, expected)
        is_usual, is_harsh = variant is None, variant is not None and variant.is_harsh
        least_scales = self.oracle.least_scales if is_usual else {}
        errors, doubts = {}, {}
        for label, wanted in expected.items():
            if isinstance(wanted, torch.Tensor):
                found = distance(actual[label], wanted, least_scales.get(label, 0.0))
                errors[label] = found.typical if is_exact(wanted) else found.worst
                limits = ErrorLimits.of_type(wanted, self._tolerance)
                if not limits.allow(found) and not (is_harsh and GROSS_ERROR.allow(found)):
                    doubts[label] = limits.objection(actual[label], wanted, found)

        if by_chance := {label: actual[label] for label in doubts if label in self.oracle.random_labels}:
            doubts = {label: doubt for label, doubt in doubts.items() if label not in by_chance}
            errors = {label: error for label, error in errors.items() if label not in by_chance}
            if is_usual:
                _raise_first(objections_by_chance(by_chance, lambda: self.oracle.outputs(arguments)))
        if doubts and self._tolerance is None:
            for label, precise in self.oracle.precise_outputs(arguments, seed, list(doubts)).items():
                if precise.corresponds_to(wanted := expected[label]):
                    scale, earlier = least_scales.get(label, 0.0), self._float64_limits[label]
                    objection = objection_given_float64(actual[label], wanted, precise, scale, is_usual, earlier)
                    doubts[label] = objection or ""
        _raise_first(doubts)
        return max((error for error in errors.values() if error < float("inf")), default=None)


def _raise_first(objections: dict[str, str]) -> None:
    for label, objection in objections.items():
        if objection:
            raise CandidateError(f"{label} is wrong: {objection}")


def _check_forms(actual: Named, expected: Named) -> None:
    if actual.keys() != expected.keys():
        raise CandidateError(f"it gives {', '.join(actual) or 'nothing'}, and the reference {', '.join(expected)}")
    for label, wanted in expected.items():
        own_form, wanted_form = _form_text(actual[label]), _form_text(wanted)
        if own_form != wanted_form:
            raise CandidateError(f"{label} is {own_form}, and the reference's is {wanted_form}")


def _form_text(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)} on {leaf.device}"
    return repr(leaf) if isinstance(leaf, _PLAIN_VALUES) else f"a {type(leaf).__name__}"
