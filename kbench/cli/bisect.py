"""`kbench bisect`."""

from typing import Any

import click

from kbench.cli.comparison_options import plan_options, take_plan
from kbench.cli.output import Output, json_option
from kbench.errors import KbenchError
from kbench.runs.bisect import bisect
from kbench.runs.worktrees import worktrees
from kbench.tables import plain


@click.command()
@click.argument("good")
@click.argument("bad")
@click.argument("line", metavar="'COMMAND'")
@click.option("--case", default="", help="Text in the name of the case to follow.  [default: the one slowed most]")
@plan_options
@json_option
def command(good: str, bad: str, line: str, case: str, timeout_s: float, **given: Any) -> None:
    """Find the commit between GOOD and BAD that slowed a case of COMMAND. Your tree is not touched."""
    output, plan = Output.take_from(given), take_plan(given)
    with worktrees() as trees:
        finding = bisect(
            trees, (good, bad), line, plan, case, timeout_s, lambda step: click.echo(plain(step), err=True)
        )
        described = [plain(trees.describe(commit)) for commit in finding.commits]
    slowdown = finding.slowdown
    heading = "first slow commit" if len(described) == 1 else "the first slow commit is one of"
    summary = {"case": slowdown.match.label, "metric": slowdown.metric, "slowdown_pct": 100 * slowdown.worsening}
    output.emit("\n  ".join([f"{heading}:", *described]), lambda: {**summary, "commits": finding.commits})
    if len(described) > 1:
        raise KbenchError("commits that had to be skipped hide which one it is")
