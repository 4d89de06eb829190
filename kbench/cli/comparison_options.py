"""What `compare`, `ab`, `bisect` and `history` share."""

from typing import Any

import click

from kbench.cli.output import Output
from kbench.cli.values import Finite, option_group
from kbench.compare.comparison import Comparison
from kbench.errors import KbenchError
from kbench.report.comparison import comparison_json, comparison_text
from kbench.runs.ab import LEAST_PAIRS, Plan
from kbench.tables import plain


class Percent(Finite):
    """Gives a share. The sign is required, since a bare 0.05 could mean 5% or 0.05%."""

    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not str(value).strip().endswith("%"):
            self.fail(f"write {value} with a percent sign, as in 2.5%.", param, ctx)
        return super().convert(str(value).strip()[:-1], param, ctx) / 100


metric_option = click.option(
    "--metric", "metrics", multiple=True, help="A metric to judge; may be repeated.  [default: each case's main ones]"
)
gate_option = click.option(
    "--fail-above", type=Percent(min=0), help="Exit with 1 if a case is slower by more, as in 2.5%."
)
plan_options = option_group(
    metric_option,
    click.option("--detect", type=Percent(min=1.5), default="5%", help="Run pairs enough to find a change this small."),
    click.option(
        "--max-pairs", type=click.IntRange(min=2 * LEAST_PAIRS), default=Plan.max_pairs, help="For one comparison."
    ),
    click.option("--budget-s", type=Finite(min=0), default=Plan.budget_s, help="Time for one comparison."),
    click.option("--timeout-s", type=Finite(min=0, min_open=True), default=3600, help="For one run of the command."),
)


def take_plan(given: dict[str, Any]) -> Plan:
    return Plan(**{name: given.pop(name) for name in ("metrics", "detect", "max_pairs", "budget_s")})


def deliver_comparison(comparison: Comparison, output: Output, fail_above: float | None, footer: str = "") -> None:
    text = comparison_text(comparison, output.markdown)
    output.emit(f"{text}\n\n{footer}" if footer else text, lambda: comparison_json(comparison))
    for warning in comparison.warnings:
        click.echo(f"warning: {plain(warning)}", err=True)
    if fail_above is not None and (failure := comparison.gate_failure(fail_above)):
        raise KbenchError(plain(failure))
