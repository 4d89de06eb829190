"""`kbench bisect`."""

from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.comparison_options import parse_output
from kbench.cli.output import json_option
from kbench.cli.pair_options import pair_options
from kbench.errors import KbenchError
from kbench.runs.ab import Effort
from kbench.runs.bisect import BisectSettings, bisect
from kbench.runs.pairs import Pairing
from kbench.runs.worktrees import worktrees
from kbench.tables import plain


@click.command()
@click.argument("good")
@click.argument("bad")
@click.argument("line", metavar="'COMMAND'")
@click.option("--case", default="", help="Text in the name of the case to follow.  [default: the one slowed most]")
@pair_options
@json_option
def command(json_path: str | None, **options: Any) -> None:
    """Find the commit between GOOD and BAD that slowed a case of COMMAND. Your tree is not touched."""
    output, settings = parse_output(json_path), _parse(**options)
    with worktrees() as trees:
        finding = bisect(trees, settings, log=lambda step: click.echo(plain(step), err=True))
        described = [plain(trees.describe(commit)) for commit in finding.commits]
    slowdown = finding.slowdown
    heading = "first slow commit" if len(described) == 1 else "the first slow commit is one of"
    summary = {"case": slowdown.match.label, "metric": slowdown.metric, "slowdown_pct": 100 * slowdown.worsening}
    output.emit("\n  ".join([f"{heading}:", *described]), lambda: {**summary, "commits": finding.commits})
    if len(described) > 1:
        raise KbenchError("commits that had to be skipped hide which one it is")


def _parse(
    *,
    good: str,
    bad: str,
    line: str,
    case: str,
    metrics: Sequence[str],
    detect: float,
    max_pairs: int,
    budget_s: float,
    timeout_s: float,
    take_turns: bool | None,
) -> BisectSettings:
    effort = Effort(metrics, detect, max_pairs, budget_s)
    return BisectSettings(good, bad, line, case, timeout_s, effort, Pairing(take_turns))
