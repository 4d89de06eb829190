"""Allows for a machine that ran at another speed for one side, as the runs' yardsticks show."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from kbench.compare.verdict import Estimate
from kbench.results.method import SCHEDULER
from kbench.results.metrics import better_sign
from kbench.results.result import Result

_SENSITIVITY = 1.25  # some code suffers more from a busy neighbour than any yardstick does
_UNITS_OF_SPEED = ("_us", "_ms", "_s")


def allowing_for_machine(estimate: Estimate, metric: str, base: Sequence[Result], new: Sequence[Result]) -> Estimate:
    """A slower machine can pass for slower code, and a faster one can hide it."""
    if not _is_speed(metric):
        return estimate
    slowed, sped_up = _SENSITIVITY * _log_slowdown(base, new), _SENSITIVITY * _log_slowdown(new, base)
    rise, fall = (slowed, sped_up) if better_sign(metric) < 0 else (sped_up, slowed)
    return replace(estimate, margin=max(estimate.margin, sped_up), machine_rise=rise, machine_fall=fall)


def could_be_the_machine(log_change: float, metric: str, base: Sequence[Result], new: Sequence[Result]) -> bool:
    return allowing_for_machine(Estimate(log_change, 0, 0), metric, base, new).least_size <= 0


def _is_speed(metric: str) -> bool:
    return metric.endswith(_UNITS_OF_SPEED) and bool(better_sign(metric))


def _log_slowdown(first: Sequence[Result], second: Sequence[Result]) -> float:
    """By the yardstick that slowed most from the first runs to the second; 0 if none did."""
    before, after = _mean_logs(first), _mean_logs(second)
    rises = {name: max(0.0, after[name] - before[name]) for name in before.keys() & after.keys()}
    return rises.pop(SCHEDULER, 0.0) + max(rises.values(), default=0.0)  # waiting comes on top


def _mean_logs(runs: Sequence[Result]) -> dict[str, float]:
    logs: dict[str, list[float]] = {}
    for run in runs:
        for name, value in (run.method.yardsticks or {}).items():
            if value > 0:
                logs.setdefault(name, []).append(math.log(value))
    return {name: fmean(values) for name, values in logs.items()}
