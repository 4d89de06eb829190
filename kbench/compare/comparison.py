"""Compares two sets of results, case by case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kbench.compare.across import match_across
from kbench.compare.change import Estimator, MetricChange, changes_of, has_metric, metrics_to_judge, unpaired_change
from kbench.compare.matching import Match, Matching, match_cases
from kbench.compare.verdict import FALSE_ALARM_RATE
from kbench.results.cases import by_case
from kbench.results.metrics import better_sign
from kbench.results.result import Result


@dataclass
class Comparison:
    """All that a gate needs to know. `compare`, `ab`, `history` and the pytest fixture each make one."""

    changes: list[MetricChange] = field(default_factory=list)
    only_in_base: list[str] = field(default_factory=list)
    only_in_new: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # labels, on the new side
    failures: list[str] = field(default_factory=list)  # a sentence for each of those
    gaps: list[str] = field(default_factory=list)  # evidence that is missing, and what would supply it
    warnings: list[str] = field(default_factory=list)
    needs_base: bool = True  # False where the new side is the first baseline, or has been accepted as one

    def add_failure(self, label: str, what_happened: str) -> None:
        self.failed.append(label)
        self.failures.append(f"{label} {what_happened}")


def compare(
    base: Sequence[Result], new: Sequence[Result], metrics: Collection[str] = (), across: str | None = None
) -> Comparison:
    """`across` names a parameter in which the two sides of a case may differ."""
    sides = by_case(base), by_case(new)
    return compare_matches(match_across(across, *sides) if across else match_cases(*sides), metrics, unpaired_change)


def compare_matches(matching: Matching, wanted: Collection[str], estimate: Estimator) -> Comparison:
    comparison = Comparison(only_in_base=matching.only_in_base, only_in_new=matching.only_in_new)
    for label, error in matching.failed:
        comparison.add_failure(label, f"failed to run: {error}")
    comparison.warnings += [
        f"{label} was measured again with other threads or another cache setting, which makes it another case; "
        "use the same on both sides"
        for label in matching.under_other_conditions
    ]
    judged = [(match, _usable_metrics(match, wanted, comparison)) for match in matching.matches]
    # The rate is shared out, so that a large suite raises no more false alarms than one case.
    false_alarm_rate = FALSE_ALARM_RATE / max(1, sum(len(metrics) for _, metrics in judged))
    for match, metrics in judged:
        changes = changes_of(match, metrics, estimate, false_alarm_rate)
        comparison.changes += changes
        comparison.warnings += _warnings(match, metrics, changes)
    comparison.warnings = list(dict.fromkeys(comparison.warnings))
    if matching.matches and not (comparison.changes or comparison.gaps or comparison.failed):
        comparison.gaps.append(f"no case of the base has {' or '.join(wanted)}; check --metric")
    return comparison


def _usable_metrics(match: Match, wanted: Collection[str], comparison: Comparison) -> list[str]:
    """The metrics that can be compared. Whatever stands in the way of the others goes into `comparison`."""
    (old_failed, old_total), (new_failed, new_total) = _request_counts(match.base), _request_counts(match.new)
    if new_failed and new_failed / new_total > old_failed / max(old_total, 1):
        # The times are those of the requests that succeeded, so they say nothing.
        counts = f"{new_failed:,} of {new_total:,}, against {old_failed:,} of {old_total:,}"
        comparison.add_failure(match.label, f"has more failed requests: {counts}")
        return []
    metrics = metrics_to_judge(match.base, match.new, wanted)
    usable = [metric for metric in metrics if has_metric(match, metric)]
    gaps = [
        f"{match.label} lacks {metric} in some runs; {_remedy_for_lack(match, metric)}"
        for metric in metrics
        if metric not in usable
    ]
    if (metrics or not wanted) and not any(map(better_sign, metrics)):
        gaps.append(f"{match.label} has no metric whose name says which way is better; choose one with --metric")
    if match.is_across_hardware:
        gaps.append(f"{match.label} ran on different hardware on the two sides; measure both on one kind")
    comparison.gaps += gaps
    return usable


def _remedy_for_lack(match: Match, metric: str) -> str:
    if any(metric in (run.method.withheld or ()) for run in (*match.base, *match.new)):
        return "kbench could not keep up with the server, so give it a core of its own or a lighter load"
    return "measure both sides in the same way"


def _request_counts(runs: Sequence[Result]) -> tuple[int, int]:
    """The requests that failed, and all that ended."""
    failed = sum(run.metrics.get("requests_failed", 0) for run in runs)
    return round(failed), round(failed + sum(run.metrics.get("requests_ok", 0) for run in runs))


def _warnings(match: Match, metrics: Sequence[str], changes: Sequence[MetricChange]) -> list[str]:
    warnings = [
        f"{aspect} differs between the sides: {first} against {second}" for aspect, first, second in match.differences()
    ]
    if len({run.time_metric for run in (*match.base, *match.new)}) > 1:
        warnings.append(f"{match.label} lacks kernel time in some runs, so all its runs are judged by wall time")
    shown = {change.metric for change in changes}
    warnings += [
        f"{match.label} improved in {metric} while its wall time rose, so it is judged by wall time; "
        "work may have moved to where the timer cannot see it"
        for metric in metrics
        if metric not in shown
    ]
    return warnings
