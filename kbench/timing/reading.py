"""From a case's samples to its kernel time. docs/method.md explains the steps for the CPU."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbench.results.result import Kernel
from kbench.results.statistics import MIN_SAMPLES_FOR_INTERVAL, median, median_interval_pct, quantile
from kbench.timing.tally import ProfiledCall, Tally

_LEAST_KEPT_SHARE = 0.1  # of a recorded time, however much recording is thought to have cost
_COST_ERROR = 0.3  # how far the calibrated cost of recording is usually out, as a share of it
_LEAST_SPEED_ERROR = 0.03  # and the machine's speed, between profiled calls and the others
_MOST_COST_FACTOR = 3


@dataclass(frozen=True)
class Reading:
    tally: Tally
    kernel_us: list[float] = field(default_factory=list)  # empty where there is no kernel time
    interval_pct: float | None = None
    cost_factor: float = 0.0  # what recording really cost, over what calibration expects
    scale: float = 1.0  # from the profile's clock to the unprofiled one

    @property
    def headline_us(self) -> list[float]:
        return self.kernel_us or self.tally.wall_us

    def corrected_us(self, recorded_ns: float, cost_ns: float) -> float:
        return self.scale * _less_cost(recorded_ns, self.cost_factor * cost_ns) / 1e3

    def sequence_totals_us(self) -> dict[tuple[str, ...], list[float]]:
        """For each sequence of kernels that a call ran, the total time of each kernel in it."""
        return {
            names: [
                self._calls_per_profiled_call * self.corrected_us(duration_ns, cost_ns)
                for duration_ns, cost_ns in zip(sequence.durations_ns, sequence.costs_ns, strict=True)
            ]
            for names, sequence in self.tally.sequences.items()
        }

    def kernels(self) -> list[Kernel]:
        """A row per name, the longest first."""
        counts: Counter[str] = Counter()
        totals_us: dict[str, float] = {}
        for names, durations_us in self.sequence_totals_us().items():
            calls = self.tally.sequences[names].calls
            for name, duration_us in zip(names, durations_us, strict=True):
                counts[name] += calls
                totals_us[name] = totals_us.get(name, 0.0) + duration_us
        rows = [Kernel(name, round(counts[name] * self._calls_per_profiled_call), totals_us[name]) for name in counts]
        return sorted(rows, key=lambda kernel: -kernel.total_us)

    @property
    def _calls_per_profiled_call(self) -> float:
        return len(self.kernel_us) / len(self.tally.profiled)


def read(tally: Tally, kernels_are_on_host: bool) -> Reading:
    if not tally.profiled or median([call.busy_ns for call in tally.profiled]) <= 0:
        return Reading(tally, interval_pct=median_interval_pct(tally.wall_us))
    if kernels_are_on_host:
        return _reconciled(tally)
    kernel_us = [call.busy_ns / 1e3 for call in tally.profiled]
    return Reading(tally, kernel_us, median_interval_pct(kernel_us))


def _reconciled(tally: Tally) -> Reading:
    """The profile gives the proportions, and the unprofiled clock the scale."""
    calls, wall_ns = tally.profiled, median(tally.wall_us) * 1e3
    cost_factor = _cost_factor(calls, tally.wall_us, tally.short_blocks or len(calls))
    kernel_ns = [_less_cost(call.busy_ns, cost_factor * call.cost_in_kernels_ns) for call in calls]
    whole_ns = [busy_ns + _overhead_ns(call, cost_factor) for busy_ns, call in zip(kernel_ns, calls, strict=True)]

    # Wall time says much about kernels that fill the call, and little about a short one behind a long sleep.
    busy_ns = median([call.busy_ns for call in calls])
    other_ns = median([call.duration_ns - call.busy_ns for call in calls])
    has_few_profiled = len(calls) < min(MIN_SAMPLES_FOR_INTERVAL, len(tally.wall_us))
    wall_weight = 1.0 if has_few_profiled else busy_ns**2 / (busy_ns**2 + other_ns**2)
    scale = 1 + wall_weight * (wall_ns / median(whole_ns) - 1)
    scale = min(scale, (1 - 1e-9) * wall_ns / median(kernel_ns))  # the margin is for rounding

    wall_interval_pct = median_interval_pct(tally.wall_us)
    if has_few_profiled:  # their share of kernel time applies to all the calls that were timed
        share = scale * median(kernel_ns) / wall_ns
        return Reading(tally, [share * time_us for time_us in tally.wall_us], wall_interval_pct, cost_factor, scale)
    kernel_us = [scale * time_ns / 1e3 for time_ns in kernel_ns]
    interval_pct = median_interval_pct(kernel_us)
    if interval_pct is not None and wall_interval_pct is not None:
        interval_pct = max(interval_pct, wall_weight * wall_interval_pct)
    return Reading(tally, kernel_us, interval_pct, cost_factor, scale)


def _cost_factor(calls: Sequence[ProfiledCall], wall_us: Sequence[float], independent_calls: int) -> float:
    """Profiled calls are rarely slower by just the expected cost.

    Either that cost or the machine's speed was other than thought. Each takes the blame by how uncertain it is.
    """
    cost_ns, wall_ns = median([call.cost_ns for call in calls]), median(wall_us) * 1e3
    spread_ns = (quantile(wall_us, 0.9) - quantile(wall_us, 0.1)) * 1e3
    speed_error_ns = max(_LEAST_SPEED_ERROR * wall_ns, spread_ns / math.sqrt(independent_calls))
    unexplained_ns = median([call.duration_ns for call in calls]) - wall_ns - cost_ns
    cost_error_ns = _COST_ERROR * cost_ns
    blame = cost_error_ns**2 / (cost_error_ns**2 + speed_error_ns**2)
    return min(max(0.0, 1 + blame * unexplained_ns / max(1.0, cost_ns)), _MOST_COST_FACTOR)


def _overhead_ns(call: ProfiledCall, cost_factor: float) -> float:
    return max(0.0, call.duration_ns - call.busy_ns - cost_factor * (call.cost_ns - call.cost_in_kernels_ns))


def _less_cost(recorded_ns: float, cost_ns: float) -> float:
    return max(recorded_ns - cost_ns, _LEAST_KEPT_SHARE * recorded_ns)
