"""`kbench report`."""

from collections.abc import Sequence
from pathlib import Path

import click

from kbench.cli.output import STANDARD_OUTPUT, check_output_path, write_output
from kbench.cli.result_inputs import RESULTS_PATH, load, results_argument
from kbench.imports import require_extra


@click.command()
@results_argument
@click.option("--base", type=RESULTS_PATH, help="Results to compare with.")
@click.option("-o", "--output", metavar="FILE", default="report.html", help="Use - for standard output.")
def command(paths: Sequence[Path], base: Path | None, output: str) -> None:
    """Draw RESULTS, or the store, as one HTML file that works offline."""
    require_extra("report", "matplotlib", "jinja2")
    check_output_path(output, "--output", [*paths, *filter(None, [base])])
    results = load(paths)
    base_results = load([base], keep_samples=False) if base else []
    from kbench.report.html.page import render_page

    write_output(output, render_page(results, base_results).encode())
    if output != STANDARD_OUTPUT:
        click.echo(f"report  {output}")
