"""How one case changed: which metrics stand for it, and what each of them did."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kbench.compare.machine_speed import allowing_for_machine
from kbench.compare.matching import Match
from kbench.compare.verdict import SAME_WITHIN, Estimate, unpaired
from kbench.results.metrics import better_sign, headline_metrics
from kbench.results.result import Result

KERNEL_TIME, WALL_TIME = "kernel_time_us", "wall_time_us"


@dataclass(frozen=True)
class MetricChange:
    """One metric of one case, on the two sides."""

    match: Match
    metric: str
    base_value: float
    new_value: float
    estimate: Estimate | None  # None where a value is zero or less
    runs: tuple[int, int]
    is_judged: bool = True  # False for a wall time that is only shown
    wall_check: "WallCheck | None" = None

    @property
    def verdict(self) -> str:
        if self.estimate is None:
            return "same" if self.base_value == self.new_value else "unclear"
        return self.estimate.verdict(better_sign(self.metric))

    @property
    def is_confirmed(self) -> bool:
        return not (self.estimate and self.estimate.doubt)

    @property
    def log_worsening(self) -> float:
        return -better_sign(self.metric) * self.estimate.change if self.estimate else 0.0

    @property
    def worsening(self) -> float:
        """By what share the metric got worse: time over the base's, or the base's rate over the rate."""
        return math.expm1(self.log_worsening)


@dataclass(frozen=True)
class WallCheck:
    """Beside a kernel time that did not clearly fall: what a gate needs to rule out that work left the kernels."""

    wall: MetricChange
    largest_kernel_fall: float  # on a log scale


# From a case, a metric that all its runs have, and a false alarm rate.
Estimator = Callable[[Match, str, float], MetricChange]


def metrics_to_judge(base: Sequence[Result], new: Sequence[Result], wanted: Collection[str] = ()) -> list[str]:
    """`wanted`, or else the case's headline metrics, as far as the base has them. The new runs may lack some.

    Wall time stands in for kernel time unless every run on both sides has a kernel time to trust.
    """
    runs = [*base, *new]
    in_base = dict.fromkeys(name for run in base for name in (*run.metrics, *(run.method.withheld or ())))
    has_kernel_time = all(run.time_metric == KERNEL_TIME for run in runs)
    has_wall_time = any(WALL_TIME in run.metrics for run in runs)
    if KERNEL_TIME in in_base and not has_kernel_time and has_wall_time:
        in_base = {name: None for name in in_base if not name.startswith("kernel_")} | {WALL_TIME: None}
        wanted = [WALL_TIME if name == KERNEL_TIME else name for name in wanted]
    elif WALL_TIME in in_base and KERNEL_TIME not in in_base:
        wanted = [WALL_TIME if name == KERNEL_TIME else name for name in wanted]
    return [name for name in dict.fromkeys(wanted) if name in in_base] if wanted else headline_metrics(in_base)


def has_metric(match: Match, metric: str) -> bool:
    """Whether every new run has it, and any run of the base."""
    in_base = any(metric in run.comparable_metrics for run in match.base)
    return in_base and all(metric in run.comparable_metrics for run in match.new)


def changes_of(
    match: Match, metrics: Sequence[str], estimate: Estimator, false_alarm_rate: float
) -> list[MetricChange]:
    """A change for each metric, and one for wall time where it bears on them.

    Kernel time also falls when work moves to where the timer cannot see it, and only wall time shows that.
    """
    changes = [estimate(match, metric, false_alarm_rate) for metric in metrics]
    if not changes or not has_metric(match, WALL_TIME):
        return changes
    wall = estimate(match, WALL_TIME, false_alarm_rate)
    others = [change for change in changes if change.metric != WALL_TIME]
    if match.is_across_parameter:  # a larger batch rightly takes longer and does more samples per second
        return [*others, wall]
    if wall.verdict == "slower":
        others = [change for change in others if change.verdict != "faster"]
    if WALL_TIME in metrics or len(others) < len(changes):
        return [wall, *others]
    if not has_metric(wall.match, KERNEL_TIME):
        return changes
    # A history chooses its base for each metric, so this takes kernel time over wall time's base.
    kernel = estimate(wall.match, KERNEL_TIME, false_alarm_rate)
    if kernel.verdict == "faster" or _lost_a_kernel(wall.match) or kernel.estimate is None:
        return [*changes, wall]
    check = WallCheck(wall, kernel.estimate.margin - kernel.estimate.change)
    is_more_overhead = wall.verdict == "slower" and wall.log_worsening > kernel.log_worsening + SAME_WITHIN
    shown = [replace(wall, is_judged=False)] if is_more_overhead else []
    return [replace(changes[0], wall_check=check), *changes[1:], *shown]


def _lost_a_kernel(match: Match) -> bool:
    in_every_base_run = set.intersection(*({kernel.name for kernel in run.kernels} for run in match.base))
    in_new = {kernel.name for run in match.new for kernel in run.kernels}
    return bool(in_new and in_every_base_run - in_new)


def values_of(runs: Sequence[Result], metric: str) -> list[float]:
    return [run.metrics[metric] for run in runs if metric in run.comparable_metrics]


def unpaired_change(match: Match, metric: str, false_alarm_rate: float) -> MetricChange:
    """For runs that were not made in pairs."""
    base, new = values_of(match.base, metric), values_of(match.new, metric)
    runs = len(base), len(new)
    if min(*base, *new) <= 0:
        return MetricChange(match, metric, fmean(base), fmean(new), None, runs)
    base_logs, new_logs = list(map(math.log, base)), list(map(math.log, new))
    within_runs = math.hypot(_own_interval(match.base, metric), _own_interval(match.new, metric))
    estimate = unpaired(base_logs, new_logs, false_alarm_rate, within_runs)
    estimate = allowing_for_machine(estimate, metric, match.base, match.new)
    return MetricChange(match, metric, math.exp(fmean(base_logs)), math.exp(fmean(new_logs)), estimate, runs)


def _own_interval(runs: Sequence[Result], metric: str) -> float:
    return math.log1p(fmean(max(0, run.interval_pct(metric) or 0) for run in runs) / 100)
