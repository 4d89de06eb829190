"""`kbench ab`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.comparison_options import deliver_comparison, gate_option, plan_options, take_plan
from kbench.cli.output import Output, json_option, markdown_option
from kbench.compare.comparison import Comparison
from kbench.compare.verdict import FLOOR
from kbench.errors import BadInputError
from kbench.results.statistics import median
from kbench.runs.ab import Pairs, run_ab
from kbench.runs.process import Command
from kbench.runs.worktrees import worktrees
from kbench.units import percent_text


@click.command()
@click.argument("commands", nargs=-1, required=True)
@click.option("--git", "revisions", nargs=2, metavar="REV_A REV_B", help="Run one command on these two commits.")
@plan_options
@gate_option
@json_option
@markdown_option
def command(
    commands: Sequence[str], revisions: Sequence[str] | None, fail_above: float | None, timeout_s: float, **given: Any
) -> None:
    """Is command B slower or faster than command A? Each may be anything that measures with kbench.

    \b
    kbench ab 'COMMAND A' 'COMMAND B'
    kbench ab --git REV_A REV_B 'COMMAND'
    """
    output, plan = Output.take_from(given), take_plan(given)
    if len(commands) != (1 if revisions else 2):
        raise BadInputError("give two commands, each in quotes; or --git REV_A REV_B and one command")
    with contextlib.ExitStack() as stack:
        if revisions:
            trees = stack.enter_context(worktrees())
            commits = list(map(trees.resolve, revisions))
            first, second = (stack.enter_context(trees.command_at(c, commands[0], timeout_s)) for c in commits)
        else:
            first, second = (Command(line, timeout_s=timeout_s) for line in commands)
        pairs = Pairs((first, second))
        pairs.warm_up()
        comparison = run_ab(pairs, plan)
    is_self = commits[0] == commits[1] if revisions else commands[0] == commands[1]
    deliver_comparison(comparison, output, fail_above, _sensitivity(comparison, pairs.count, is_self))


def _sensitivity(comparison: Comparison, pair_count: int, is_self: bool) -> str:
    floors_pct = [100 * math.expm1(min(row.estimate.half_width, 5) + FLOOR) for row in comparison.rows if row.estimate]
    if not floors_pct:
        return ""
    worst = f", and {percent_text(max(floors_pct))} in the noisiest case" if len(floors_pct) > 1 else ""
    subject = "Both sides are the same, so this is the noise floor: over" if is_self else "Over"
    typical = percent_text(median(floors_pct))
    return f"{subject} {pair_count} pairs, the smallest change that could be called is {typical}{worst}."
