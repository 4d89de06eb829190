"""How much error rounding explains. docs/ops.md gives the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kbench.families.check.distance import Distance, distance, is_exact, is_finite, scale_of, worst_element_text

FEW_ELEMENTS = 64  # so few that their scale and their rounding errors vary widely from draw to draw

# The narrower types get one rounding step. The wider ones leave room for long sums, but not for a narrower type.
_TYPICAL_ERROR = {torch.float32: 2e-5, torch.complex64: 2e-5, torch.float64: 1e-10, torch.complex128: 1e-10}
_WORST_OVER_TYPICAL = 8
_OWN_ERROR_MARGIN = 4
_NUDGE_MARGIN = 2
_MOST_TYPICAL_ERROR = 0.5  # zeros have an error of 1
_NOISE_RATIO = 30


@dataclass(frozen=True)
class ErrorLimits:
    worst: float = 0.0
    typical: float = 0.0

    @classmethod
    def of_type(cls, tensor: torch.Tensor, tolerance: float | None = None) -> "ErrorLimits":
        if is_exact(tensor):
            return cls()
        if tolerance is not None:
            return cls(tolerance, math.inf)
        typical = _TYPICAL_ERROR.get(tensor.dtype) or torch.finfo(tensor.dtype).eps
        return cls(_WORST_OVER_TYPICAL * typical, typical)

    @classmethod
    def widest(cls, limits: Sequence["ErrorLimits"]) -> "ErrorLimits":
        return cls(max(own.worst for own in limits), max(own.typical for own in limits))

    def allow(self, found: Distance) -> bool:
        return found.worst <= self.worst and found.typical <= self.typical

    def objection(self, actual: torch.Tensor, expected: torch.Tensor, found: Distance) -> str:
        element = worst_element_text(actual, expected, found)
        if is_exact(expected):
            return f"{found.unequal_count:,} of {expected.numel():,} values differ; {element}"
        if found.worst == math.inf:
            return element
        if found.worst > self.worst:
            return f"{element}, an error of {found.worst:.3g} of the scale, and {self.worst:.3g} is allowed"
        return f"the typical error is {found.typical:.3g} of the scale, and {self.typical:.3g} is allowed; {element}"


GROSS_ERROR = ErrorLimits(worst=1 / 8, typical=1 / 64)


@dataclass(frozen=True)
class PreciseOutput:
    """One output of the reference, computed in float64."""

    value: torch.Tensor
    nudged: Sequence[Distance]  # how far it moves when the inputs move by about their own rounding

    def corresponds_to(self, expected: torch.Tensor) -> bool:
        return self.value.shape == expected.shape and is_finite(self.value) == is_finite(expected)


def objection_given_float64(
    actual: torch.Tensor,
    expected: torch.Tensor,
    precise: PreciseOutput,
    least_scale: float,
    is_required: bool,
    earlier_limits: list[ErrorLimits],
) -> str | None:
    """A candidate may be a few times as far from float64 as the reference is.

    Where the reference is itself too far off to judge by, there is an objection only if a verdict `is_required`.
    A threshold, such as ReLU's, flips with rounding in some draws and not in others. So the widest of the
    `earlier_limits` for this output holds too, and a required verdict adds its own to them.
    """
    own, found = (distance(tensor, precise.value, least_scale) for tensor in (expected, actual))
    margin = _OWN_ERROR_MARGIN * (2 if expected.numel() <= FEW_ELEMENTS else 1)
    if is_exact(expected):  # rounding decides a few ties and thresholds
        unstable_count = max(other.unequal_count for other in (own, *precise.nudged))
        limits = ErrorLimits(math.inf, margin * unstable_count / expected.numel())
    elif _is_rounding_noise(expected, precise.value) and found.worst < math.inf:
        if scale_of(actual) <= _NOISE_RATIO * scale_of(expected):
            return None
        limits = ErrorLimits.of_type(expected)
    else:
        base = ErrorLimits.widest([ErrorLimits.of_type(expected), *earlier_limits])
        limits = ErrorLimits(
            max(base.worst, margin * own.worst, *(_NUDGE_MARGIN * moved.worst for moved in precise.nudged)),
            max(base.typical, margin * own.typical, *(_NUDGE_MARGIN * moved.typical for moved in precise.nudged)),
        )
        if is_required:
            earlier_limits[:] = [limits]
    if limits.typical > _MOST_TYPICAL_ERROR:
        if not is_required:
            return None
        limits = ErrorLimits(limits.worst, _MOST_TYPICAL_ERROR)
    if limits.allow(found):
        return None
    return f"{limits.objection(actual, precise.value, found)} (against the reference run in float64)"


def _is_rounding_noise(expected: torch.Tensor, precise: torch.Tensor) -> bool:
    """As is the gradient of a bias in front of a batch norm, which is zero in exact arithmetic."""
    return scale_of(expected) > _NOISE_RATIO * scale_of(precise)
