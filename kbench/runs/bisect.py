"""Finds the commit that slowed a case, with git's bisect and paired runs against the good commit."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kbench.compare.change import MetricChange, has_metric
from kbench.compare.verdict import FALSE_ALARM_RATE
from kbench.errors import BadInputError, KbenchError
from kbench.git import GitError, git
from kbench.runs.ab import Effort, growing, run_ab
from kbench.runs.pairs import Pairing, Pairs
from kbench.runs.process import CommandFailedError
from kbench.runs.worktrees import Worktrees

_ONLY_SKIPPED_LEFT = 2  # git bisect's exit status


@dataclass(frozen=True)
class BisectSettings:
    good: str
    bad: str
    line: str
    case: str  # text in the label of the case to follow
    timeout_s: float | None
    effort: Effort
    pairing: Pairing


@dataclass
class Culprit:
    slowdown: MetricChange  # of the bad commit against the good one
    commits: list[str]  # more than one if those that were skipped hide which it is


def bisect(trees: Worktrees, settings: BisectSettings, log: Callable[[str], None]) -> Culprit:
    good, bad = trees.resolve(settings.good), trees.resolve(settings.bad)
    if good == bad or git("merge-base", good, bad, folder=trees.clone, accepted_statuses=(0, 1)) != good:
        raise BadInputError(f"{settings.good} must be an ancestor of {settings.bad}")
    with trees.command_at(good, settings.line, settings.timeout_s) as baseline:
        with trees.command_at(bad, settings.line, settings.timeout_s) as slow:
            slowdown = _worst_slowdown(Pairs((baseline, slow), settings.pairing, log), settings)
        log(f"{slowdown.match.label} is {100 * slowdown.worsening:.1f}% slower in {slowdown.metric}")
        answer = _git_bisect(trees, "start", "--no-checkout", bad, good)
        while "first bad commit" not in answer:
            commit = git("rev-parse", "BISECT_HEAD", folder=trees.clone)
            with trees.command_at(commit, settings.line, settings.timeout_s) as candidate:
                verdict, reason = _judge(Pairs((baseline, candidate), settings.pairing, log), slowdown, settings.effort)
            log(f"{verdict:4}  {trees.describe(commit)}  ({reason})")
            answer = _git_bisect(trees, verdict, commit)
    pattern = r"^([0-9a-f]{40,64})$" if "could be any of" in answer else r"^([0-9a-f]{40,64}) is the first bad commit"
    return Culprit(slowdown, re.findall(pattern, answer, re.MULTILINE))


def _git_bisect(trees: Worktrees, *arguments: str) -> str:
    answer = git("bisect", *arguments, folder=trees.clone, accepted_statuses=(0, _ONLY_SKIPPED_LEFT))
    if "Bisecting" not in answer and "first bad commit" not in answer.replace("'", ""):
        raise GitError(f"git bisect answered: {answer}")
    # A commit's subject follows, and must not be taken for git's own words.
    return "" if answer.startswith("Bisecting") else answer.replace("'", "")


def _worst_slowdown(pairs: Pairs, settings: BisectSettings) -> MetricChange:
    comparison = run_ab(pairs, settings.effort)
    changes = [change for change in comparison.changes if change.is_judged and change.match.mentions(settings.case)]
    if not changes:
        raise BadInputError(f"no case that both commits measure matches --case {settings.case!r}")
    worst = max(changes, key=lambda change: (change.verdict == "slower", change.worsening))
    if worst.verdict != "slower":
        raise KbenchError(
            f"the bad commit is not measurably slower than the good one: at worst {worst.match.label} "
            f"reads {100 * worst.worsening:+.1f}% ({worst.verdict})"
        )
    return worst


def _judge(pairs: Pairs, slowdown: MetricChange, effort: Effort) -> tuple[str, str]:
    """Bad if the commit is clearly past half of the whole slowdown, and good if clearly short of it."""
    halfway = slowdown.log_worsening / 2
    try:
        for _ in growing(pairs, effort):
            change = _same_change(pairs, slowdown)
            if change is None or change.estimate is None:
                return "skip", "it does not measure the case"
            if abs(change.log_worsening - halfway) > change.estimate.margin:
                verdict = "bad" if change.log_worsening > halfway else "good"
                return verdict, f"{100 * change.worsening:+.1f}% over {pairs.count} pairs"
    except CommandFailedError as error:
        return "skip", str(error)
    return "skip", f"too near half of the slowdown after {pairs.count} pairs"


def _same_change(pairs: Pairs, slowdown: MetricChange) -> MetricChange | None:
    """What these pairs show for the case and metric of `slowdown`."""
    for match in pairs.matching().matches:
        if match.key == slowdown.match.key and has_metric(match, slowdown.metric):
            return pairs.change(match, slowdown.metric, FALSE_ALARM_RATE)
    return None
