"""The options of `ab` and `bisect` on how to run pairs of processes."""

import click

from kbench.cli.comparison_options import detect_option, metric_option
from kbench.cli.values import Finite, option_group
from kbench.runs.ab import LEAST_PAIRS, Effort

pair_options = option_group(
    metric_option,
    detect_option,
    click.option(
        "--max-pairs", type=click.IntRange(min=LEAST_PAIRS), default=Effort.max_pairs, help="For one comparison."
    ),
    click.option("--budget-s", type=Finite(min=0), default=Effort.budget_s, help="Time for one comparison."),
    click.option("--timeout-s", type=Finite(min=0, min_open=True), default=3600, help="For one run of the command."),
    click.option(
        "--take-turns/--no-take-turns",
        default=None,
        help="Keep both processes of a pair alive, and sample them in turns.  [default: where that is safe]",
    ),
)
