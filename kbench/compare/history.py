"""Each case over commits, and where its level changed."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbench.compare.change import metrics_to_judge
from kbench.compare.levels import Shift, find_shifts
from kbench.compare.machine_speed import could_be_the_machine
from kbench.errors import BadInputError
from kbench.git import commits_oldest_first, resolve_commit
from kbench.results.cases import CaseKey, Cases, by_case, environment_of, full_label, short_labels
from kbench.results.metrics import better_sign
from kbench.results.result import Result
from kbench.results.statistics import median

_COMMITS_BESIDE_A_SHIFT = 2  # the fewest that a level has


@dataclass(frozen=True)
class Timeline:
    """The committed runs of this branch."""

    commits: list[str]  # those that were measured, oldest first; times, for runs outside a repository
    cases: Cases  # each case's runs, oldest commit first
    has_chosen_start: bool = False


@dataclass
class Series:
    key: CaseKey
    label: str
    metric: str
    commits: list[str]
    values: list[float]  # the median of each commit's runs
    shifts: list[Shift]

    @property
    def worsening(self) -> float:
        """Of the present level against the best before it."""
        if not self.shifts:
            return 0.0
        present = self.shifts[-1].level_after
        return math.expm1(max(better_sign(self.metric) * (shift.level_before - present) for shift in self.shifts))


def commit_of(result: Result) -> str:
    environment = environment_of(result)
    return environment.git_commit or environment.time


def is_committed(result: Result) -> bool:
    """A run on uncommitted changes says nothing about its commit."""
    return not environment_of(result).git_dirty


def timeline_of(results: Sequence[Result], case: str = "", since: str | None = None) -> Timeline:
    """Only cases with `case` in their label, and only from the commit `since` on."""
    committed = list(filter(is_committed, results))
    commits = _ordered_commits(committed, since)
    place_of = {commit: place for place, commit in enumerate(commits)}
    on_branch = [result for result in committed if commit_of(result) in place_of]
    cases = by_case(sorted(on_branch, key=lambda result: place_of[commit_of(result)]))
    chosen = {
        key: runs
        for (key, runs), label in zip(cases.items(), short_labels(list(cases)), strict=True)
        if case in label or case in full_label(runs[0])
    }
    return Timeline(commits, chosen, has_chosen_start=bool(since))


def histories(timeline: Timeline, metrics: Collection[str] = ()) -> list[Series]:
    found = []
    for (key, runs), label in zip(timeline.cases.items(), short_labels(list(timeline.cases)), strict=True):
        sound = [run for run in runs if not run.error]
        for metric in metrics_to_judge(sound, [], metrics):
            if at_commit := runs_by_commit(sound, metric):
                values = commit_medians(at_commit, metric)
                shifts = [_with_cause(shift, [*at_commit.values()], metric) for shift in find_shifts(np.log(values))]
                found.append(Series(key, label, metric, list(at_commit), values, shifts))
    return found


def _with_cause(shift: Shift, runs_of_commits: Sequence[Sequence[Result]], metric: str) -> Shift:
    before = itertools.chain(*runs_of_commits[: shift.last_before + 1][-_COMMITS_BESIDE_A_SHIFT:])
    after = itertools.chain(*runs_of_commits[shift.first_after :][:_COMMITS_BESIDE_A_SHIFT])
    log_change = shift.level_after - shift.level_before
    return replace(shift, could_be_the_machine=could_be_the_machine(log_change, metric, [*before], [*after]))


def runs_by_commit(runs: Sequence[Result], metric: str) -> dict[str, list[Result]]:
    """Only the runs with a positive value of the metric."""
    at_commit: dict[str, list[Result]] = {}
    for run in runs:
        if run.comparable_metrics.get(metric, 0) > 0:
            at_commit.setdefault(commit_of(run), []).append(run)
    return at_commit


def commit_medians(at_commit: Mapping[str, Sequence[Result]], metric: str) -> list[float]:
    return [median([run.metrics[metric] for run in runs]) for runs in at_commit.values()]


def _ordered_commits(results: Sequence[Result], since: str | None) -> list[str]:
    """In the order of this branch, leaving other branches out. Without its history, as first measured."""
    in_time_order = sorted(results, key=lambda result: environment_of(result).time)
    measured = dict.fromkeys(map(commit_of, in_time_order))
    ordered = commits_oldest_first()
    if measured.keys().isdisjoint(ordered):
        head = resolve_commit("HEAD")
        ordered = sorted(measured, key=lambda commit: commit == head)  # a shallow clone still knows its last commit
        ordered = _on_likely_branches(ordered, in_time_order)
    if since:
        commit = resolve_commit(since) or since
        starts = [place for place, other in enumerate(ordered) if other.startswith(commit)]
        if len(starts) != 1:
            raise BadInputError(f"--since: {since} names {len(starts)} commits of this history, not one")
        ordered = ordered[starts[0] :]
    return [commit for commit in ordered if commit in measured]


def _on_likely_branches(commits: list[str], results: Sequence[Result]) -> list[str]:
    """With no history to ask, only the newest commit's branch and the main line, which has the most commits."""
    branch_of = {commit_of(result): environment_of(result).git_branch for result in results}
    main_line = [branch for branch, _ in Counter(filter(None, branch_of.values())).most_common(1)]
    kept = {None, *main_line, *(branch_of[commit] for commit in commits[-1:])}
    return [commit for commit in commits if branch_of[commit] in kept]
