"""`kbench ab`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from kbench.cli.comparison_options import allowance_options, limit_option, parse_gate, parse_output, publish_comparison
from kbench.cli.output import Output, json_option, markdown_option, note
from kbench.cli.pair_options import pair_options
from kbench.compare.gate import Gate
from kbench.errors import BadInputError
from kbench.report.comparison import sensitivity_text
from kbench.runs.ab import Effort, run_ab
from kbench.runs.pairs import Pairing, Pairs
from kbench.runs.process import Command
from kbench.runs.worktrees import worktrees
from kbench.tables import plain

_REMEDY = "raise --max-pairs and --budget-s, or use a quieter machine"
_UNPAIRED_HINT = "if the cases on one side only correspond, give them the same names, or pass --pair-in-order"


@dataclass(frozen=True)
class AbSettings:
    lines: Sequence[str]
    revisions: Sequence[str] | None
    timeout_s: float
    pairing: Pairing
    effort: Effort
    gate: Gate | None
    output: Output


@click.command()
@click.argument("commands", nargs=-1, required=True)
@click.option("--git", "revisions", nargs=2, metavar="REV_A REV_B", help="Run one command on these two commits.")
@click.option("--pair-in-order", is_flag=True, help="Pair cases with different names in the order of measuring.")
@pair_options
@limit_option
@allowance_options
@json_option
@markdown_option
def command(**options: Any) -> None:
    """Is command B slower or faster than command A? Each may be anything that measures with kbench.

    \b
    kbench ab 'COMMAND A' 'COMMAND B'
    kbench ab --git REV_A REV_B 'COMMAND'
    """
    settings = _parse(**options)
    with _commands(settings) as (commands, is_self_comparison):
        pairs = Pairs(commands, settings.pairing, lambda message: note(plain(message)))
        comparison = run_ab(pairs, settings.effort, settings.gate)
    if comparison.only_in_base and len(comparison.only_in_base) == len(comparison.only_in_new):
        note(_UNPAIRED_HINT)
    footer = sensitivity_text(comparison, pairs.count, bool(pairs.took_turns), is_self_comparison)
    publish_comparison(comparison, settings.output, settings.gate, _REMEDY, footer)


def _parse(
    *,
    commands: Sequence[str],
    revisions: Sequence[str] | None,
    pair_in_order: bool,
    metrics: Sequence[str],
    detect: float,
    max_pairs: int,
    budget_s: float,
    timeout_s: float,
    take_turns: bool | None,
    fail_above: float | None,
    allow_missing: bool,
    allow_undecided: bool,
    json_path: str | None,
    markdown: bool,
) -> AbSettings:
    if len(commands) != (1 if revisions else 2):
        raise BadInputError("give two commands, each in quotes; or --git REV_A REV_B and one command")
    return AbSettings(
        lines=commands,
        revisions=revisions,
        timeout_s=timeout_s,
        pairing=Pairing(take_turns, pair_in_order),
        effort=Effort(metrics, detect, max_pairs, budget_s),
        gate=parse_gate(fail_above, detect, allow_missing, allow_undecided),
        output=parse_output(json_path, markdown),
    )


@contextlib.contextmanager
def _commands(settings: AbSettings) -> Iterator[tuple[tuple[Command, Command], bool]]:
    """The two commands, and whether they run the same code."""
    if not settings.revisions:
        first, second = (Command(line, timeout_s=settings.timeout_s) for line in settings.lines)
        yield (first, second), first == second
        return
    [line] = settings.lines
    with worktrees() as trees:
        old, new = map(trees.resolve, settings.revisions)
        with (
            trees.command_at(old, line, settings.timeout_s) as first,
            trees.command_at(new, line, settings.timeout_s) as second,
        ):
            yield (first, second), old == new
