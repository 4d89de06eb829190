"""Judges an output that is random, as dropout's is, by whether the reference could have given it."""

import math
import statistics
from collections.abc import Callable, Mapping

import torch

from kbench.families.check.tolerance import ErrorLimits

_RUNS_FOR_MEAN = 8
_RUNS_FOR_SPREAD = 16
_MOST_DEVIATIONS = 10
_ZEROS = "share of zeros"


def objections_by_chance(
    actual: Mapping[str, torch.Tensor], run_reference: Callable[[], Mapping[str, torch.Tensor]]
) -> dict[str, str]:
    """By output. `run_reference` uses the same inputs each time, and other random numbers."""
    means = {label: torch.zeros_like(tensor, dtype=torch.float32) for label, tensor in actual.items()}
    for _ in range(_RUNS_FOR_MEAN):
        outputs = run_reference()
        for label, mean in means.items():
            mean += _finite(outputs[label]) / _RUNS_FOR_MEAN
    usual: dict[str, list[dict[str, float]]] = {label: [] for label in actual}
    for _ in range(_RUNS_FOR_SPREAD):
        outputs = run_reference()
        for label, mean in means.items():
            usual[label].append(_features(outputs[label], mean))
    found = {label: _objection(tensor, means[label], usual[label]) for label, tensor in actual.items()}
    return {label: objection for label, objection in found.items() if objection}


def _objection(actual: torch.Tensor, mean: torch.Tensor, usual: list[dict[str, float]]) -> str | None:
    for name, value in _features(actual, mean).items():
        values = [features[name] for features in usual]
        centre = statistics.fmean(values)
        rounding = ErrorLimits.of_type(actual).typical * max(1.0, abs(centre))
        rare_zeros = 2 / math.sqrt(actual.numel()) if name == _ZEROS else 0.0  # which a few runs may not show
        if abs(value - centre) > _MOST_DEVIATIONS * statistics.stdev(values) + rounding + rare_zeros:
            return f"its {name} is {value:.4g}, and the reference's is {min(values):.4g} to {max(values):.4g}"
    return None


def _features(output: torch.Tensor, mean: torch.Tensor) -> dict[str, float]:
    values, size = _finite(output), float(mean.norm()) or 1.0
    return {
        "share of infinities and NaNs": 1 - int(output.float().isfinite().count_nonzero()) / output.numel(),
        "distance from the mean output": float((values - mean).norm()) / size,
        "likeness to the mean output": float((values * mean).sum()) / size**2,
        _ZEROS: 1 - int(values.count_nonzero()) / output.numel(),
    }


def _finite(output: torch.Tensor) -> torch.Tensor:
    return output.float().nan_to_num(0, 0, 0)
