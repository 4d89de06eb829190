"""Each case over commits, and where its level changed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from kbench.compare.levels import Shift, find_shifts
from kbench.errors import BadInputError
from kbench.git import commits_oldest_first, resolve_commit
from kbench.results.cases import by_case, comparable_in, environment_of, full_label, short_labels
from kbench.results.metrics import better_sign, headline_metrics
from kbench.results.result import Result
from kbench.results.statistics import median

_SHORT_COMMIT = 10


@dataclass
class Series:
    label: str
    hardware: str
    metric: str
    commits: list[str]  # or times, for runs outside a repository
    values: list[float]  # the median of each commit's runs
    shifts: list[Shift]

    @property
    def worsening(self) -> float:
        """Of the present level against the best before it, so that a lasting slowdown never becomes the baseline."""
        if not self.shifts:
            return 0.0
        sign = better_sign(self.metric)
        return math.expm1(max(sign * (shift.level_before - self.shifts[-1].level_after) for shift in self.shifts))

    def commit_range(self, shift: Shift) -> str:
        return f"{short_commit(self.commits[shift.last_before])}..{short_commit(self.commits[shift.first_after])}"

    def describe(self, shift: Shift) -> str:
        change_pct = 100 * math.expm1(shift.level_after - shift.level_before)
        motion = "crept" if shift.is_creep else "stepped"
        return f"{self.label}: {self.metric} {motion} {change_pct:+.1f}% in {self.commit_range(shift)}"


def short_commit(commit: str) -> str:
    return commit[:_SHORT_COMMIT] if commit.isalnum() else commit


def is_committed(result: Result) -> bool:
    """A run on uncommitted changes says nothing about its commit."""
    return not environment_of(result).git_dirty


def why_latest_is_unjudged(results: Sequence[Result], case: str = "") -> str | None:
    """A gate must not pass on older runs alone."""
    chosen = [result for result in results if case in full_label(result)]
    newest = max(chosen, key=lambda result: environment_of(result).time, default=None)
    if newest is None:
        return None
    if not is_committed(newest):
        return "the newest run was on uncommitted changes, so the check says nothing about it"
    failed = [result for result in chosen if result.error and _commit(result) == _commit(newest)]
    return f"{full_label(failed[0])} failed at the latest commit: {failed[0].error}" if failed else None


def histories(
    results: Sequence[Result], case: str = "", metrics: Collection[str] = (), since: str | None = None
) -> list[Series]:
    place_of = _commit_places(results, since)
    groups = by_case(result for result in results if _commit(result) in place_of)
    labels = short_labels([runs[0] for runs in groups.values()])
    found = []
    for label, (key, runs) in zip(labels, groups.items(), strict=True):
        if case not in label and case not in full_label(runs[0]):
            continue
        for metric in metrics or headline_metrics(
            comparable_in(runs, dict.fromkeys(name for run in runs for name in run.metrics))
        ):
            at_commit: dict[str, list[float]] = {}
            for run in runs:
                if run.metrics.get(metric, 0) > 0:
                    at_commit.setdefault(_commit(run), []).append(run.metrics[metric])
            if commits := sorted(at_commit, key=place_of.__getitem__):
                values = [own[0] if len(own := at_commit[commit]) == 1 else median(own) for commit in commits]
                found.append(Series(label, key.hardware, metric, commits, values, find_shifts(np.log(values))))
    return found


def _commit(result: Result) -> str:
    environment = environment_of(result)
    return environment.git_commit or environment.time


def _commit_places(results: Sequence[Result], since: str | None) -> dict[str, int]:
    """In the order of this branch, leaving other branches out. Without the repository, as first measured."""
    measured = list(dict.fromkeys(map(_commit, sorted(results, key=lambda result: environment_of(result).time))))
    known, branch = set(measured), commits_oldest_first()
    ordered = measured if known.isdisjoint(branch) else branch
    if since:
        commit = resolve_commit(since) or since
        starts = [place for place, other in enumerate(ordered) if other.startswith(commit)]
        if len(starts) != 1:
            raise BadInputError(f"--since: {since} names {len(starts)} commits of this history, not one")
        ordered = ordered[starts[0] :]
    return {commit: place for place, commit in enumerate(ordered) if commit in known}
