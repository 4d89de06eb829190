"""Finds the commit that slowed a case, with git's bisect and paired runs against the good commit."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kbench.compare.comparison import Row
from kbench.compare.verdict import FALSE_ALARM_RATE
from kbench.errors import BadInputError, KbenchError
from kbench.git import GitError, git
from kbench.results.cases import CaseKey, case_key, full_label
from kbench.runs.ab import LEAST_PAIRS, Pairs, Plan, paired_row, run_ab
from kbench.runs.process import Command, CommandFailedError
from kbench.runs.worktrees import Worktrees

_MORE_PAIRS = 4
_ONLY_SKIPPED_LEFT = 2  # git bisect's exit status


@dataclass
class Finding:
    slowdown: Row  # of the bad commit against the good one
    commits: list[str]  # more than one if those that were skipped hide which it is


def bisect(
    trees: Worktrees,
    revisions: tuple[str, str],
    line: str,
    plan: Plan,
    case: str,
    timeout_s: float | None,
    log: Callable[[str], None],
) -> Finding:
    good, bad = map(trees.resolve, revisions)
    if good == bad or git("merge-base", good, bad, folder=trees.clone, accepted_statuses=(0, 1)) != good:
        raise BadInputError(f"{revisions[0]} must be an ancestor of {revisions[1]}")
    with trees.command_at(good, line, timeout_s) as baseline:
        with trees.command_at(bad, line, timeout_s) as slow:
            slowdown = _worst_slowdown(baseline, slow, plan, case)
        log(f"{slowdown.match.label} is {100 * slowdown.worsening:.1f}% slower in {slowdown.metric}")
        answer = _git_bisect(trees, "start", "--no-checkout", bad, good)
        while "first bad commit" not in answer:
            commit = git("rev-parse", "BISECT_HEAD", folder=trees.clone)
            with trees.command_at(commit, line, timeout_s) as candidate:
                verdict, reason = _judge(Pairs((baseline, candidate)), slowdown, plan)
            log(f"{verdict:4}  {trees.describe(commit)}  ({reason})")
            answer = _git_bisect(trees, verdict, commit)
    pattern = r"^([0-9a-f]{40,64})$" if "could be any of" in answer else r"^([0-9a-f]{40,64}) is the first bad commit"
    return Finding(slowdown, re.findall(pattern, answer, re.MULTILINE))


def _git_bisect(trees: Worktrees, *arguments: str) -> str:
    answer = git("bisect", *arguments, folder=trees.clone, accepted_statuses=(0, _ONLY_SKIPPED_LEFT))
    if "Bisecting" not in answer and "first bad commit" not in answer.replace("'", ""):
        raise GitError(f"git bisect answered: {answer}")
    # A commit's subject follows, and must not be taken for git's own words.
    return "" if answer.startswith("Bisecting") else answer.replace("'", "")


def _worst_slowdown(baseline: Command, slow: Command, plan: Plan, case: str) -> Row:
    pairs = Pairs((baseline, slow))
    pairs.warm_up()
    rows = [row for row in run_ab(pairs, plan).rows if case in row.match.label or case in full_label(row.match.new[0])]
    if not rows:
        raise BadInputError(f"no case that both commits measure matches --case {case!r}")
    worst = max(rows, key=lambda row: (row.verdict == "slower", row.worsening))
    if worst.verdict != "slower":
        raise KbenchError(
            f"the bad commit is not measurably slower than the good one: at worst {worst.match.label} "
            f"reads {100 * worst.worsening:+.1f}% ({worst.verdict})"
        )
    return worst


def _judge(pairs: Pairs, slowdown: Row, plan: Plan) -> tuple[str, str]:
    """Bad if the commit is clearly past half of the whole slowdown, and good if clearly short of it."""
    assert slowdown.estimate is not None
    halfway = slowdown.estimate.change / 2
    try:
        pairs.commands[1].run()
        while pairs.count < plan.max_pairs:
            pairs.add(_MORE_PAIRS if pairs.count else LEAST_PAIRS, "judging")
            row = _row_of(pairs, case_key(slowdown.match.base[0]), slowdown.metric)
            if row is None or row.estimate is None:
                return "skip", "it does not measure the case"
            if abs(row.estimate.change - halfway) > row.estimate.half_width:
                verdict = "bad" if row.estimate.change / halfway > 1 else "good"
                return verdict, f"{100 * row.worsening:+.1f}% over {pairs.count} pairs"
    except CommandFailedError as error:
        return "skip", str(error)
    return "skip", f"too near half of the slowdown after {pairs.count} pairs"


def _row_of(pairs: Pairs, key: CaseKey, metric: str) -> Row | None:
    match = next((match for match in pairs.matches()[1] if case_key(match.base[0]) == key), None)
    return paired_row(match, metric, FALSE_ALARM_RATE) if match else None
