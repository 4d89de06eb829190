"""Whether a change is real. Runs are counted, not calls, and ratios are taken on a log scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

FALSE_ALARM_RATE = 0.01
FLOOR = math.log(1.01)  # a change is called only if its whole interval lies beyond this
SAME_WITHIN = math.log(1.03)
MISS_RATE = 0.01  # how often a case's true change may lie beyond its margin, on one side
USUAL_SPREAD = math.log(1.05)  # between two processes that run the same code
_UNCONFIRMED_DOUBT = math.log(1.10)
_RUNS_THAT_SHOW_NOISE = 4
_TRIMMED_SHARE = 0.2
_LOOKS_DIVISOR = 12  # chosen by simulation; a test holds the rates that it gives


@dataclass(frozen=True)
class Estimate:
    """The log of new over base, with its uncertainty."""

    change: float
    half_width: float  # of the interval that calls a change; it widens with the suite, to hold false alarms down
    margin: float  # how far the true change may lie to one side; a miss concerns one case, so this does not widen
    doubt: float = 0  # where the noise was assumed and not measured: how much further a change must go to fail a gate
    # How much of a rise in the metric, and of a fall, the machine's own speed can account for.
    machine_rise: float = 0
    machine_fall: float = 0

    @property
    def ratio(self) -> float:
        return math.exp(self.change)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = (math.exp(max(-20, min(end, 20))) for end in self._log_interval)  # keeps it finite
        return low, high

    @property
    def least_size(self) -> float:
        """How far the interval lies from no change; negative if it holds that."""
        low, high = self._log_interval
        return max(low, -high)

    @property
    def is_widened_by_machine(self) -> bool:
        """Whether the machine's own speed, and not the noise, sets the interval or the margin."""
        reach = max(self.machine_rise, self.machine_fall)
        return reach > self.half_width or (reach > 0 and self.margin in (self.machine_rise, self.machine_fall))

    @property
    def _log_interval(self) -> tuple[float, float]:
        below, above = max(self.half_width, self.machine_rise), max(self.half_width, self.machine_fall)
        return self.change - below, self.change + above

    def verdict(self, better_sign: int) -> str:
        if self.least_size > FLOOR:
            return "changed" if not better_sign else "faster" if self.change * better_sign > 0 else "slower"
        return "same" if max(map(abs, self._log_interval)) < SAME_WITHIN else "unclear"


def from_standard_error(
    change: float, standard_error: float, degrees: float, false_alarm_rate: float, looks: float = 1
) -> Estimate:
    """`looks` is the number of chances that the caller gives the data to mislead."""
    half_width = t_quantile(degrees, false_alarm_rate / looks) * standard_error
    margin = t_quantile(degrees, 2 * MISS_RATE / looks) * standard_error
    return Estimate(change, half_width, margin)


def t_quantile(degrees: float, false_alarm_rate: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - false_alarm_rate / 2))


def unpaired(
    base_logs: Sequence[float], new_logs: Sequence[float], false_alarm_rate: float, within_runs: float = 0
) -> Estimate:
    """From the spread between runs, or from the usual spread where the runs are too few to show theirs.

    `within_runs` is the uncertainty that the runs report themselves.
    """
    ranges = sum(max(side) - min(side) for side in (base_logs, new_logs))
    reach = math.hypot(USUAL_SPREAD, ranges, within_runs)
    assumed = Estimate(fmean(new_logs) - fmean(base_logs), reach, reach, _UNCONFIRMED_DOUBT)
    if len(base_logs) == len(new_logs) == 1:
        return assumed
    measured = _student(base_logs, new_logs, false_alarm_rate)
    # Two or three runs can give a very wide interval, which must not hide what one run per side would show.
    has_few_runs = max(len(base_logs), len(new_logs)) < _RUNS_THAT_SHOW_NOISE
    if has_few_runs and measured.verdict(0) == "unclear" and assumed.half_width < measured.half_width:
        return assumed
    return measured


def _student(base_logs: Sequence[float], new_logs: Sequence[float], false_alarm_rate: float) -> Estimate:
    """Student's interval, or Welch's if both sides have runs enough. At least one side has two runs."""
    sides = base_logs, new_logs
    means = [fmean(side) for side in sides]
    squares = [sum((value - mean) ** 2 for value in side) for side, mean in zip(sides, means, strict=True)]
    degrees: float = len(base_logs) + len(new_logs) - 2
    variance = sum(squares) / degrees * (1 / len(base_logs) + 1 / len(new_logs))
    if min(map(len, sides)) >= _RUNS_THAT_SHOW_NOISE and variance:
        parts = [square / (len(side) - 1) / len(side) for side, square in zip(sides, squares, strict=True)]
        variance = sum(parts)
        degrees = variance**2 / sum(part**2 / (len(side) - 1) for side, part in zip(sides, parts, strict=True))
    return from_standard_error(means[1] - means[0], math.sqrt(variance), degrees, false_alarm_rate)


def paired(differences: Sequence[float], false_alarm_rate: float) -> Estimate:
    """The trimmed mean's interval (Tukey and McLaughlin), since a process now and then meets outside load.

    It holds its rates although it is taken again after every two pairs, from six on. Early looks get most of
    each rate, since most comparisons end there, and a late look differs little from the one before.
    """
    centre, deviation, kept = _trimmed(differences)
    if kept < 2:
        return Estimate(centre, math.inf, math.inf)
    looks = max(1, len(differences) ** 2 / _LOOKS_DIVISOR)
    return from_standard_error(centre, deviation / math.sqrt(len(differences)), kept - 1, false_alarm_rate, looks)


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """The mean, the deviation that stands in for one value's, and how many values were kept."""
    cut = int(len(values) * _TRIMMED_SHARE)
    kept = sorted(values)[cut : len(values) - cut]
    if len(kept) < 2:
        return kept[0], math.inf, 1
    winsorised = kept[:1] * cut + kept + kept[-1:] * cut
    middle = fmean(winsorised)
    squares = sum((value - middle) ** 2 for value in winsorised)
    return fmean(kept), math.sqrt(squares * len(values) / (len(kept) * (len(kept) - 1))), len(kept)
