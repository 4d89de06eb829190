"""`kbench compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.comparison_options import deliver_comparison, gate_option, metric_option
from kbench.cli.output import Output, json_option, markdown_option
from kbench.cli.result_inputs import RESULTS_PATH, load
from kbench.compare.comparison import compare
from kbench.errors import BadInputError


@click.command()
@click.argument("base", type=RESULTS_PATH)
@click.argument("new", type=RESULTS_PATH)
@metric_option
@gate_option
@json_option
@markdown_option
def command(base: Path, new: Path, metrics: Sequence[str], fail_above: float | None, **given: Any) -> None:
    """Compare results of kbench, pytest-benchmark or PyTorch's v3 format: files, or folders of several runs."""
    output = Output.take_from(given, inputs=[base, new])
    sides = [load([path], keep_samples=False, skips_bad=fail_above is None) for path in (base, new)]
    known = {name for result in sides[1] for name in result.metrics}
    if unknown := [name for name in metrics if name not in known]:
        raise BadInputError(f"--metric: {new} has no {unknown[0]}; it has {', '.join(sorted(known)[:40])}")
    deliver_comparison(compare(sides[0], sides[1], metrics), output, fail_above)
