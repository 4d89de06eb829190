"""Compares a history's newest commit with each case's best level, so that no slowdown becomes the baseline."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from kbench.compare.change import MetricChange, metrics_to_judge, unpaired_change, values_of
from kbench.compare.comparison import Comparison, compare_matches
from kbench.compare.history import Timeline, commit_medians, commit_of, is_committed, runs_by_commit
from kbench.compare.levels import LEAST_POINTS, Level, levels_of, noise_of
from kbench.compare.machine_speed import allowing_for_machine
from kbench.compare.matching import Match, match_cases
from kbench.compare.verdict import USUAL_SPREAD, Estimate, from_standard_error
from kbench.git import first_parents, resolve_commit
from kbench.results.cases import Cases, environment_of
from kbench.results.metrics import better_sign
from kbench.results.result import Result

_LONE_RUN_DOUBT = math.log(2)  # a neighbour on the same core can halve one run's speed
_RECOVERIES_OF_DOUBT = 2  # one swing is seldom the largest that a machine can make
_LONE_BEST_GAPS = 5  # times the usual difference between neighbouring commits
_RUNS_THAT_AGREE = 3


def compare_newest(timeline: Timeline, results: Sequence[Result], metrics: Collection[str] = ()) -> Comparison:
    """The cases that must be there are those of the commit measured before the newest.

    `results` are all that were read, with those that the timeline left out.
    """
    newest, previous = timeline.commits[-1:], _previous_commits(timeline.commits)
    base: Cases = {}
    new: Cases = {}
    for key, runs in timeline.cases.items():
        if latest := [run for run in runs if commit_of(run) in newest]:
            new[key] = latest
        earlier = runs[: len(runs) - len(latest)]
        if earlier and (latest or any(commit_of(run) in previous for run in earlier)):
            base[key] = earlier
    base = _less_other_machines(base, new, previous)
    comparison = compare_matches(match_cases(base, new), metrics, _change_from_best)
    is_first_ever = all(is_committed(result) and commit_of(result) in newest for result in results)
    comparison.needs_base = not (is_first_ever or (timeline.has_chosen_start and len(timeline.commits) == 1))
    comparison.gaps += _unmeasured_work(newest, results)
    if not new:
        comparison.gaps.append("no case has a result at the newest commit; check --case and --since")
    elif metrics and not any(metrics_to_judge(runs, [], metrics) for runs in new.values()):
        comparison.gaps.append(f"no case has {' or '.join(metrics)} at the newest commit; check --metric")
    return comparison


def _previous_commits(commits: Sequence[str]) -> set[str]:
    """The commit measured before the newest and, after a merge, the last one measured on the line merged into."""
    earlier = set(commits[:-1])
    on_first_parents = (commit for commit in first_parents(commits[-1]) if commit in earlier) if earlier else ()
    return {*commits[-2:-1], *itertools.islice(on_first_parents, 1)}


def _less_other_machines(base: Cases, new: Cases, previous: Collection[str]) -> Cases:
    """In a mixed pool each commit meets one machine. A case with a history on this one is not gone from the last."""
    machines_before = {key.hardware for key, runs in base.items() if any(commit_of(run) in previous for run in runs)}
    if not machines_before.isdisjoint(key.hardware for key in new):
        return base
    followed = {key._replace(hardware="") for key in new if key in base}
    return {key: runs for key, runs in base.items() if key in new or key._replace(hardware="") not in followed}


def _unmeasured_work(newest: Sequence[str], results: Sequence[Result]) -> list[str]:
    """Why the newest results are not those of the newest code, if they are not."""
    gaps = []
    if not is_committed(max(results, key=lambda result: environment_of(result).time)):
        gaps.append("the newest run was on uncommitted changes; commit them and measure again")
    head = resolve_commit("HEAD")
    names_commits = any(environment_of(result).git_commit for result in results)
    if head and names_commits and head not in newest:
        gaps.append(f"the newest commit, {head[:10]}, has no results; measure it with --save")
    return gaps


def _change_from_best(match: Match, metric: str, false_alarm_rate: float) -> MetricChange:
    """The change's own match holds only the runs of the best level, as its base."""
    at_commit = runs_by_commit([*match.base, *match.new], metric)
    if len(at_commit) < 2 or min(values_of(match.new, metric)) <= 0:
        return unpaired_change(match, metric, false_alarm_rate)
    runs = list(at_commit.values())
    logs = np.log(commit_medians(at_commit, metric))
    sign = better_sign(metric)
    levels = levels_of(logs)
    best = max((level for level in levels if level.start < len(logs) - 1), key=lambda level: sign * level.value)
    lone_best = _lone_best(logs, runs, sign, best)
    if lone_best is not None:
        best = Level(lone_best, lone_best + 1, float(logs[lone_best]))
    base_runs = runs[best.start : min(best.end, len(logs) - 1)]
    narrowed = replace(match, base=[run for own in base_runs for run in own])
    if len(logs) < LEAST_POINTS or lone_best is not None:
        change = unpaired_change(narrowed, metric, false_alarm_rate)
    else:
        newest_weight = len(match.new) / fmean(map(len, runs[:-1]))
        base_log, estimate = _against_level(logs, best, levels[-1], sign, newest_weight, false_alarm_rate)
        estimate = allowing_for_machine(estimate, metric, narrowed.base, match.new)
        counts = len(narrowed.base), len(match.new)
        base_value = math.exp(base_log)
        change = MetricChange(narrowed, metric, base_value, base_value * estimate.ratio, estimate, counts)
    assert change.estimate is not None
    if change.verdict != "slower":
        return change
    doubt = max(change.estimate.doubt, _lone_run_doubt(change, previous_log=float(logs[-2])))
    if len(logs) < LEAST_POINTS:  # the interval then knows nothing of the noise between commits
        doubt = max(doubt, _RECOVERIES_OF_DOUBT * _largest_recovery(-sign * logs))
    return replace(change, estimate=replace(change.estimate, doubt=doubt))


def _largest_recovery(worsenings: np.ndarray) -> float:
    """The most that a series got worse at one commit and better again at the next."""
    moves = np.diff(worsenings)
    return float(np.minimum(moves[:-1], -moves[1:]).max(initial=0))


def _lone_run_doubt(change: MetricChange, previous_log: float) -> float:
    """How much of a slowdown may be outside load: none, once a second run has shown it too."""

    def is_slow(log_value: float) -> bool:
        return -better_sign(change.metric) * (log_value - math.log(change.base_value)) > change.log_worsening / 2

    newest = [is_slow(math.log(value)) for value in values_of(change.match.new, change.metric)]
    if sum(newest) + is_slow(previous_log) > 1:
        return 0
    # Beside a run that is not slow, the one that is proves nothing, however slow it is.
    return _LONE_RUN_DOUBT if len(newest) == 1 else change.log_worsening


def _lone_best(logs: np.ndarray, runs: Sequence[Sequence[Result]], sign: int, best: Level) -> int | None:
    """A commit clearly better than the best level, which has too few neighbours like it to be a level itself.

    It is no mere spike if several runs agree on it, or if the history starts with it.
    """
    least_lead = max(USUAL_SPREAD, _LONE_BEST_GAPS * float(np.median(np.abs(np.diff(logs)))))
    candidates = [place for place in range(len(logs) - 1) if place == 0 or len(runs[place]) >= _RUNS_THAT_AGREE]
    place = max(candidates, key=lambda place: sign * logs[place])
    return place if sign * (logs[place] - best.value) > least_lead else None


def _against_level(
    logs: np.ndarray, best: Level, present: Level, sign: int, newest_weight: float, false_alarm_rate: float
) -> tuple[float, Estimate]:
    """The base's log value, and the change from it. The newest commit counts as `newest_weight` usual ones."""
    noise = noise_of(logs)

    def difference(change: float, base_count: float, new_count: float) -> Estimate:
        standard_error = noise * math.sqrt(1 / base_count + 1 / new_count)
        return from_standard_error(change, standard_error, len(logs) - 2, false_alarm_rate)

    if best == present:
        earlier = logs[best.start : -1]
        base_log = float(np.median(earlier))
        return base_log, difference(float(logs[-1]) - base_log, len(earlier), newest_weight)
    newest = difference(float(logs[-1]) - best.value, best.size, newest_weight)
    if abs(logs[-1] - present.value) > newest.half_width:  # it has left the present level
        return best.value, newest
    lasting = difference(present.value - best.value, best.size, present.size)
    # The level is known more precisely, but a pass must also hold for the newest commit alone.
    margin = max(lasting.margin, newest.margin - sign * (newest.change - lasting.change))
    return best.value, replace(lasting, margin=margin)
