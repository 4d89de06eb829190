"""`kbench sweep`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kbench.cli.command_lines import command_line
from kbench.cli.output import Output, note, output_options
from kbench.cli.values import POSITIVE, CommaList, Finite, choice
from kbench.errors import BadInputError, blaming
from kbench.files import check_writable
from kbench.imports import require_extra
from kbench.results.result import Result
from kbench.runs import sweep_table
from kbench.runs.slots import Stage, local_stages
from kbench.runs.sweep import run_sweep
from kbench.runs.sweep_file import read_sweep
from kbench.runs.sweep_folder import open_folder
from kbench.units import counted


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--repeats", type=POSITIVE, help="Fresh processes for each case.  [default: the file's, or 3]")
@click.option("--timeout-s", type=Finite(min=0, min_open=True), help="For one process.  [default: the file's, or 1800]")
@click.option(
    "-o", "--output", "folder", type=Path, help="The folder of its results.  [default: a new one in ./sweeps]"
)
@click.option("--retry-failed", is_flag=True, help="When resuming, run the failed cases again.")
@click.option("--gpus", type=CommaList(click.IntRange(min=0)), help="Share the cases among these GPUs, as in 0,1,2.")
@click.option("--ray", "address", metavar="ADDRESS", help="Share them over a Ray cluster; local starts one here.")
@click.option("--format", "form", type=choice(["text", "markdown", "csv"]), default="text")
@click.option("--append-to", type=Path, metavar="FOLDER", help="Add a row to a Markdown table there for each case.")
@click.option("--experiment", help="That row's name.  [default: the folder's]")
@output_options
def command(file: Path, form: str, gpus: Sequence[int] | None, address: str | None, **given: Any) -> None:
    """Run every case of FILE: a TOML grid, or one benchmark command a line. Run it again to resume."""
    output = Output.take_from(given, inputs=[file])
    sweep = read_sweep(file, command_line)
    sweep = replace(sweep, **{name: given[name] for name in ("repeats", "timeout_s") if given[name]})
    with blaming(str(file)):
        sweep.check_size()
    if gpus and address:
        raise BadInputError("--gpus cannot go with --ray, which shares out the cluster's GPUs itself")
    if address:
        require_extra("ray", "ray")
    if given["append_to"]:
        check_writable(given["append_to"] / "table.md", "--append-to")
    rows: list[sweep_table.Row] = []

    def measure() -> list[Result]:
        all_jobs = sweep.jobs()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(open_folder(file, given["folder"], all_jobs))
            jobs = [job for job in all_jobs if not folder.has(job, count_failed=not given["retry_failed"])]
            if jobs and not folder.is_of_this_code:
                raise BadInputError(f"--output: {folder.path} holds runs of other code; name a new folder")
            done = len(all_jobs) - len(jobs)
            note(f"results go to {folder.path}" + (f", which has {counted(done, 'run')} already" if done else ""))
            if jobs:
                stages = _ray_stages(address, stack) if address else local_stages(gpus)
                run_sweep(jobs, stages, folder, sweep.timeout_s)
            folder.mark_finished()
            results_of = {job: folder.read(job) for job in all_jobs}
        rows[:] = sweep_table.summarise(sweep, results_of)
        known = {name for row in rows for run in row.runs for name in run.metrics}
        if missing := [name for name in sweep.metrics if name not in known]:
            note(f"no result has {', '.join(missing)}; they have {', '.join(sorted(known)) or 'no metrics'}")
        if given["append_to"]:
            sweep_table.append_experiment(given["append_to"], given["experiment"] or folder.path.name, rows)
        return [result for results in results_of.values() for result in results]

    def text(_: Sequence[Result]) -> list[str]:
        return [
            sweep_table.as_csv(rows)
            if form == "csv"
            else sweep_table.as_text(rows, form == "markdown" or output.markdown)
        ]

    output.deliver(measure, text, with_table=False, with_warnings=False)


def _ray_stages(address: str, stack: contextlib.ExitStack) -> list[Stage]:
    from kbench.runs.cluster import ray_stages

    return stack.enter_context(ray_stages(address))
