"""`kbench export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from kbench.cli.output import STANDARD_OUTPUT, check_output_path, note, write_output
from kbench.cli.result_inputs import benchmark_name_option, load, load_as_records, note_skipped, results_argument
from kbench.errors import BadInputError
from kbench.export import pytest_benchmark, spreadsheet, v3
from kbench.export.sources import name_failures
from kbench.results.cases import full_label, named_apart


@click.command()
@results_argument
@click.option("--format", "form", type=click.Choice(["oss-v3", "pytest-benchmark", "csv"]), required=True)
@click.option("-o", "--output", metavar="FILE", default=STANDARD_OUTPUT, help="Use - for standard output.")
@click.option("--each-row", is_flag=True, help="Write v3 as one record per line, not as a JSON list.")
@benchmark_name_option
def command(paths: Sequence[Path], form: str, output: str, each_row: bool, benchmark_name: str) -> None:
    """Write RESULTS, or the store, in another tool's format."""
    check_output_path(output, "--output", paths)
    if each_row and form != "oss-v3":
        raise BadInputError("--each-row goes with --format oss-v3")
    content: bytes | bytearray
    if form == "csv":
        content = spreadsheet.encode(named_apart(load(paths, keep_samples=False)))
    elif form == "pytest-benchmark":
        results = load(paths)
        name_failures(results, note_skipped)
        content = pytest_benchmark.encode(named_apart(results))
        for result in results:
            if not (result.error or pytest_benchmark.can_hold(result)):
                note_skipped(f"{full_label(result)} has no samples of kernel or wall time, which this format needs")
    else:
        content = v3.encode(load_as_records(paths, benchmark_name), each_row)
        if output.endswith(".jsonl"):
            note("PyTorch's uploaders read only files whose name ends in .json")
    write_output(output, content)
