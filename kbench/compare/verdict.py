"""Whether a change is real. Runs are counted, not calls, and ratios are taken on a log scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

FALSE_ALARM_RATE = 0.01
FLOOR = math.log(1.01)  # a change is called only if its whole interval lies beyond this
SAME_WITHIN = math.log(1.03)
_TRIMMED_SHARE = 0.2
_Z_POWER = 1.645  # a change of the size sought is found 19 times in 20


@dataclass(frozen=True)
class Estimate:
    """The log of new over base."""

    change: float
    half_width: float  # of its interval

    @property
    def ratio(self) -> float:
        return math.exp(self.change)

    @property
    def interval(self) -> tuple[float, float]:
        reach = min(self.half_width, 20)  # keeps it finite
        return math.exp(self.change - reach), math.exp(self.change + reach)

    def verdict(self, better_sign: int) -> str:
        if abs(self.change) - self.half_width > FLOOR:
            return "changed" if not better_sign else "faster" if self.change * better_sign > 0 else "slower"
        return "same" if abs(self.change) + self.half_width < SAME_WITHIN else "unclear"


def t_quantile(degrees: float, false_alarm_rate: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - false_alarm_rate / 2))


def unpaired(base_logs: Sequence[float], new_logs: Sequence[float], false_alarm_rate: float) -> Estimate:
    """Student's interval, or Welch's if both sides have runs enough. At least one side has two runs."""
    sides = base_logs, new_logs
    means = [fmean(side) for side in sides]
    squares = [sum((value - mean) ** 2 for value in side) for side, mean in zip(sides, means, strict=True)]
    degrees: float = len(base_logs) + len(new_logs) - 2
    variance = sum(squares) / degrees * (1 / len(base_logs) + 1 / len(new_logs))
    if min(map(len, sides)) >= 4 and variance:
        parts = [square / (len(side) - 1) / len(side) for side, square in zip(sides, squares, strict=True)]
        variance = sum(parts)
        degrees = variance**2 / sum(part**2 / (len(side) - 1) for side, part in zip(sides, parts, strict=True))
    return Estimate(means[1] - means[0], t_quantile(degrees, false_alarm_rate) * math.sqrt(variance))


def paired(differences: Sequence[float], false_alarm_rate: float) -> Estimate:
    """The trimmed mean's interval (Tukey and McLaughlin), since a process now and then meets outside load."""
    centre, deviation, kept = _trimmed(differences)
    if kept < 2:
        return Estimate(centre, math.inf)
    return Estimate(centre, t_quantile(kept - 1, false_alarm_rate) * deviation / math.sqrt(len(differences)))


def pairs_needed(differences: Sequence[float], change: float, false_alarm_rate: float, most: int) -> int:
    """How many fresh pairs, as noisy as these, would show a change of that size."""
    deviation = _trimmed(differences)[1]
    for count in range(5, most):
        degrees = count - 2 * int(count * _TRIMMED_SHARE) - 1
        if (t_quantile(degrees, false_alarm_rate) + _Z_POWER) * deviation / math.sqrt(count) <= change - FLOOR:
            return count
    return most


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
