"""`kbench sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from kbench.cli.command_lines import command_line
from kbench.cli.output import Output, note, output_options
from kbench.cli.values import POSITIVE, CommaList, Finite, choice
from kbench.errors import BadInputError, blaming
from kbench.files import check_writable, redirected
from kbench.imports import require_extra
from kbench.report.sweep import append_experiment, as_csv, as_text
from kbench.results.result import Result
from kbench.runs.cluster import ray_stages
from kbench.runs.slots import local_stages
from kbench.runs.sweep import run_sweep
from kbench.runs.sweep_file import Sweep, SweepJob, read_sweep
from kbench.runs.sweep_folder import SweepFolder, open_folder
from kbench.runs.sweep_rows import sweep_rows
from kbench.units import counted


@dataclass(frozen=True)
class SweepSettings:
    file: Path
    sweep: Sweep
    folder: Path | None
    retries_failed: bool
    gpus: Sequence[int] | None
    ray_address: str | None
    form: str
    log_folder: Path | None
    experiment: str | None
    output: Output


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
def command(**options: Any) -> None:
    """Run every case of FILE: a TOML grid, or one benchmark command per line. Run it again to resume."""
    settings = _parse(**options)
    with redirected(1, to=2):  # what Ray prints is no result
        folder, results_of = _run(settings)
    _publish(settings, folder, results_of)


def _parse(
    *,
    file: Path,
    repeats: int | None,
    timeout_s: float | None,
    folder: Path | None,
    retry_failed: bool,
    gpus: Sequence[int] | None,
    address: str | None,
    form: str,
    append_to: Path | None,
    experiment: str | None,
    **output_options: Any,
) -> SweepSettings:
    output = Output.parse(output_options, [file])
    sweep = read_sweep(file, command_line)
    sweep = replace(sweep, repeats=repeats or sweep.repeats, timeout_s=timeout_s or sweep.timeout_s)
    with blaming(str(file)):
        sweep.check_size()
    if gpus and address:
        raise BadInputError("--gpus cannot go with --ray, which shares out the cluster's GPUs itself")
    if address:
        require_extra("ray", "ray")
    if append_to:
        check_writable(append_to / "table.md", "--append-to")
    return SweepSettings(file, sweep, folder, retry_failed, gpus, address, form, append_to, experiment, output)


def _run(settings: SweepSettings) -> tuple[Path, dict[SweepJob, list[Result]]]:
    all_jobs = settings.sweep.jobs()
    with open_folder(settings.file, settings.folder, all_jobs) as folder:
        jobs = [job for job in all_jobs if not folder.has(job, count_failed=not settings.retries_failed)]
        if not folder.is_of_this_code:
            _check_only_shown(folder, jobs, settings)
        folder.record_plan(settings.file.name, settings.sweep)
        done = len(all_jobs) - len(jobs)
        note(f"results go to {folder.path}" + (f", which has {counted(done, 'run')} already" if done else ""))
        if jobs:
            address = settings.ray_address
            with ray_stages(address) if address else local_stages(settings.gpus) as stages:
                run_sweep(jobs, stages, folder, settings.sweep.timeout_s)
        folder.mark_finished()
        return folder.path, {job: folder.read(job) for job in all_jobs}


def _check_only_shown(folder: SweepFolder, jobs: Sequence[SweepJob], settings: SweepSettings) -> None:
    """Runs of other code may be printed again, but neither joined by new runs nor logged as a new experiment."""
    if jobs or settings.log_folder:
        raise BadInputError(f"--output: {folder.path} holds runs of other code; name a new folder")
    note(f"{folder.path} holds runs of other code, and these are their figures; name a new folder to measure again")


def _publish(settings: SweepSettings, folder: Path, results_of: dict[SweepJob, list[Result]]) -> None:
    rows = sweep_rows(settings.sweep, results_of)
    results = [result for own in results_of.values() for result in own]
    known = {name for result in results for name in result.metrics}
    if missing := [name for name in settings.sweep.metrics if name not in known]:
        note(f"no result has {', '.join(missing)}; they have {', '.join(sorted(known)) or 'no metrics'}")
    if settings.log_folder:
        append_experiment(settings.log_folder, settings.experiment or folder.name, rows)
    markdown = settings.form == "markdown" or settings.output.markdown
    text = as_csv(rows) if settings.form == "csv" else as_text(rows, markdown)
    settings.output.publish(results, [text], with_warnings=False)
