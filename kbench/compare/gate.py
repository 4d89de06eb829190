"""The one rule by which `compare`, `ab`, `history` and the pytest fixture pass or fail."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kbench.compare.change import MetricChange
from kbench.compare.comparison import Comparison
from kbench.compare.verdict import FLOOR
from kbench.results.metrics import better_sign

DEFAULT_DETECT = 0.05


class Outcome(enum.IntEnum):
    """The values are exit statuses."""

    PASSED = 0
    FAILED = 1
    UNDECIDED = 3


@dataclass(frozen=True)
class GateDecision:
    """What stands in the way of a pass, less whatever the user allowed."""

    failures: list[str]
    slower: list[MetricChange]  # the worst first
    gone: list[str]
    gaps: list[str]
    uncertain: list[MetricChange]
    has_compared: bool = True

    @property
    def outcome(self) -> Outcome:
        if self.failures or self.slower or self.gone:
            return Outcome.FAILED
        return Outcome.UNDECIDED if self.gaps or self.uncertain else Outcome.PASSED


@dataclass(frozen=True)
class Gate:
    """Passes only if every case of the base was measured again, and none can be `detect` beyond `limit`."""

    limit: float  # both are shares: 0.05 is 5%
    detect: float = DEFAULT_DETECT
    allows_missing: bool = False
    allows_undecided: bool = False

    def decide(self, comparison: Comparison) -> GateDecision:
        outcomes = [entry for change in comparison.changes for entry in self._outcomes(change)]
        outcomes.sort(key=lambda entry: -entry[0].log_worsening)
        uncertain = [change for change, outcome in outcomes if outcome is Outcome.UNDECIDED]
        gaps = list(comparison.gaps)
        if comparison.only_in_base and not (comparison.changes or gaps):
            gaps.append("no case is on both sides, so nothing was compared; check the cases' names and parameters")
        elif comparison.needs_base and not (comparison.changes or gaps):
            gaps.append("the base has no sound run of any of these cases, so nothing was compared; measure a base")
        return GateDecision(
            failures=comparison.failures,
            slower=[change for change, outcome in outcomes if outcome is Outcome.FAILED],
            gone=[] if self.allows_missing else comparison.only_in_base,
            gaps=[] if self.allows_undecided else gaps,
            uncertain=[] if self.allows_undecided else uncertain,
            has_compared=bool(comparison.changes),
        )

    def _outcomes(self, change: MetricChange) -> Iterator[tuple[MetricChange, Outcome]]:
        if change.match.is_across_hardware:  # that is a gap already, and its ratio proves nothing
            return
        if change.is_judged and better_sign(change.metric):
            yield change, self._outcome(change)
        # More Python round the same kernels may pass. Here the data leave open that the kernels lost work.
        check = change.wall_check
        if check and check.largest_kernel_fall > self._log_ceiling and self._outcome(check.wall) is not Outcome.PASSED:
            yield check.wall, Outcome.UNDECIDED

    def _outcome(self, change: MetricChange) -> Outcome:
        estimate, worsening = change.estimate, change.log_worsening
        if estimate is None:
            return Outcome.PASSED if _did_not_worsen(change) else Outcome.UNDECIDED
        # A failure needs evidence too: the change is real, and cannot be more than `detect` short of the limit.
        at_least = estimate.least_size - estimate.doubt
        if worsening > math.log1p(self.limit) and at_least > max(FLOOR, math.log1p(max(0, self.limit - self.detect))):
            return Outcome.FAILED
        return Outcome.PASSED if worsening + estimate.margin < self._log_ceiling else Outcome.UNDECIDED

    @property
    def _log_ceiling(self) -> float:
        return math.log1p(self.limit + self.detect)


def _did_not_worsen(change: MetricChange) -> bool:
    """For values of zero or less, which have no ratio. A time of zero is no measurement."""
    if change.metric.endswith(("_us", "_ms")) and not change.metric.startswith("overhead"):
        return False
    return better_sign(change.metric) * (change.new_value - change.base_value) >= 0
