"""What the profiler spends on each event that it records inside a CPU operator."""

import functools
from collections.abc import Sequence

import torch

from kbench.results.statistics import median
from kbench.timing.case import Case
from kbench.trace.attribute import Call

CALLS = 5
RANGE_NAME = "kbench calibration"
_STEPS = 6
_WIDTH = 4


@functools.cache
def calibration_case() -> Case:
    """One operator that holds some hundred tiny ones of many kinds: views, products and pointwise."""
    with torch.inference_mode(False):
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
        weights = [zeros(3 * _WIDTH, _WIDTH), zeros(3 * _WIDTH, _WIDTH), zeros(3 * _WIDTH), zeros(3 * _WIDTH)]
        arguments = (zeros(_STEPS, 1, _WIDTH), zeros(1, 1, _WIDTH), weights, True, 1, 0.0, False, False, False)
    return Case(name="calibration", fn=torch.gru, inputs=[arguments])


def event_cost_ns(wall_times_us: Sequence[float], calls: Sequence[Call]) -> float:
    """From the calibration case, timed with and without the profiler."""
    slowdown_ns = median([call.busy_ns for call in calls]) - median(wall_times_us) * 1e3
    return max(0.0, slowdown_ns) / max(1, sum(calls[0].nested_counts))


def most_event_cost_ns(wall_times_us: Sequence[float], calls: Sequence[Call]) -> float:
    """Recording cannot have cost more than these calls were slowed by, whatever the calibration says."""
    slowdown_ns = median([call.range.duration_ns for call in calls]) - median(wall_times_us) * 1e3
    return max(0.0, slowdown_ns) / max(1, median([sum(call.nested_counts) for call in calls]))
