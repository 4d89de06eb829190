"""`kbench ops`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from kbench.cli.ops_replay import check_no_replay_flags, replay_options, run_replay
from kbench.cli.output import Output, note, output_options, prints_to_stderr
from kbench.cli.timing_options import parse_timing, timing_options, trace_lines
from kbench.cli.values import Finite, Options, choice
from kbench.errors import BadInputError, KbenchError
from kbench.ops import suite
from kbench.ops.constants import is_kernelbench_problem, syntax_of
from kbench.ops.job import (
    BUDGET_MS,
    BUILT_IN,
    COMPILED,
    PHASES,
    WARMUP_MS,
    OpsJob,
    PlannedRow,
    candidate_name,
    parse_overrides,
    split_location,
)
from kbench.report.ops import fast_p_table, measured_or_failed, ops_sections, ops_warning_lines
from kbench.results.result import REFERENCE, Result
from kbench.runs.candidate_files import failed_row, joined, run_apart, with_own_trace


@dataclass(frozen=True)
class OpsRun:
    """One target or a folder of them, and the processes that they need."""

    jobs: Sequence[OpsJob]
    timeout_s: float
    is_suite: bool = False
    problem_count: int = 1
    folder_of: Sequence[str | None] = ()  # in a suite, for each job, the folder that its candidate is from


@click.command()
@click.argument("target", required=False)
@click.option("--candidate", "candidates", metavar="FILE.py", multiple=True, help="Your own; or a folder of them.")
@click.option("--mode", type=choice(PHASES), default="forward", help="The pass to time and check.")
@click.option("--set", "overrides", metavar="NAME=A,B", multiple=True, help="Values of an axis or a constant.")
@click.option("--tolerance", type=Finite(min=0), help="Largest error, relative to the scale.  [default: by type]")
@click.option("--vary-inputs/--no-vary-inputs", default=True, help="Also check on scaled and negated inputs.")
@click.option("--compile/--no-compile", "with_compile", default=None, help="Add torch.compile.  [default: built-ins]")
@click.option("--timeout-s", type=Finite(min=0, min_open=True), default=300, help="For a candidate file, per shape.")
@replay_options
@timing_options(budget_ms=BUDGET_MS, warmup_ms=WARMUP_MS)
@output_options
def command(**options: Any) -> None:
    """Check kernels against a reference, then time them over many shapes.

    TARGET is a file with @kbench.benchmark functions (FILE.py:NAME picks one), a problem in KernelBench's format or a
    folder of them, or one of gemm, attention, softmax, layer_norm, rms_norm, conv2d, cross_entropy and copy.
    """
    if options["warmup_ms"] is None and options["warmup_runs"] is None:
        options["warmup_ms"] = WARMUP_MS
    if options["from_trace"] is not None:
        run_replay(options)
        return
    run = _parse(options)
    files = [split_location(file)[0] for job in run.jobs for file in (job.target, job.candidate_file) if file]
    output = Output.parse(options, [*files, *filter(None, [options["trace_url"]])])
    with prints_to_stderr():
        by_job = [_results_of(job, run) for job in run.jobs]
    results = joined(by_job)
    sections = ops_sections(results, output.markdown, as_one_table=run.is_suite)
    if any(run.folder_of):
        scored = [(folder, own) for folder, own in zip(run.folder_of, by_job, strict=True) if folder]
        sections.append(fast_p_table(scored, run.problem_count, output.markdown))
    for job, own in zip(run.jobs, by_job, strict=True):
        if job.timing.trace and Path(job.timing.trace).exists():  # a process that crashed wrote none
            sections += trace_lines(job.timing.trace, own)
    try:
        output.publish(measured_or_failed(results), sections, with_warnings=False)
    finally:
        for line in ops_warning_lines(results):
            click.echo(line, err=True)
    for job, own in zip(run.jobs, by_job, strict=True):
        if not run.is_suite and (job.candidate_file or len(run.jobs) == 1) and _are_all_declined(own):
            raise KbenchError(f"{job.candidate_file or job.target}: every shape was declined, so nothing was checked")


def _are_all_declined(results: Sequence[Result]) -> bool:
    """The user's own candidates, or with none of those the reference."""
    own = [result for result in results if result.params.get("candidate") not in (REFERENCE, COMPILED)]
    return all(result.is_declined for result in own or results)


def _parse(options: Options) -> OpsRun:
    check_no_replay_flags(options)
    if options["target"] is None:
        raise BadInputError(f"give a file, a folder, one of {', '.join(BUILT_IN)}; or --from-trace TRACE")
    job = OpsJob(
        timing=parse_timing(options, "ops"),
        overrides=parse_overrides(options["overrides"]),
        **{name: options[name] for name in ("target", "mode", "tolerance", "vary_inputs", "with_compile")},
    )
    candidates = [location for text in options["candidates"] for location in _locations_in(text)]
    if job.target not in BUILT_IN and Path(job.target).is_dir():
        return _suite_run(job, [Path(candidate) for candidate in candidates], options["timeout_s"])
    return OpsRun(_jobs_for_one_target(job, candidates), options["timeout_s"])


def _locations_in(text: str) -> list[str]:
    """A sweep joins a list with commas."""
    return [text] if Path(text).exists() else text.split(",")


def _jobs_for_one_target(job: OpsJob, candidates: Sequence[str]) -> list[OpsJob]:
    path, _ = split_location(job.target)
    if job.target not in BUILT_IN and not _is_python_file(path):
        raise BadInputError(f"{job.target} is no .py file, no folder, and none of {', '.join(BUILT_IN)}")
    taken = {REFERENCE, COMPILED}
    for location in candidates:
        if not _is_python_file(split_location(location)[0]):
            raise BadInputError(f"--candidate {location}: there is no such .py file")
        if candidate_name(location) in taken:
            raise BadInputError(f"--candidate {location}: another row is called {candidate_name(location)}; rename it")
        taken.add(candidate_name(location))
    if job.target in BUILT_IN:
        has_own_candidates = job.with_compile is not False
    else:
        has_own_candidates = bool(job.with_compile) or not is_kernelbench_problem(syntax_of(path))
    jobs = [job] if has_own_candidates or not candidates else []
    for location in candidates:
        own = dataclasses.replace(job, candidate_file=location)
        jobs.append(with_own_trace(own, candidate_name(location)) if jobs or candidates[1:] else own)
    return jobs


def _suite_run(job: OpsJob, folders: Sequence[Path], timeout_s: float) -> OpsRun:
    problems = suite.problems_in(Path(job.target))
    settable = {problem: suite.settable_names(problem) for problem in problems}
    for name in job.overrides.keys() - set().union(*settable.values()):
        raise BadInputError(f"--set {name}: no problem in {job.target} has such a constant")
    for folder in folders:
        if not folder.is_dir() or not any(suite.candidates_for(problem, folder) for problem in problems):
            raise BadInputError(f"--candidate {folder}: it is no folder with files named like those in {job.target}")
    jobs: list[tuple[OpsJob, str | None]] = []
    for problem in problems:
        overrides = {name: values for name, values in job.overrides.items() if name in settable[problem]}
        own = dataclasses.replace(job, target=str(problem), overrides=overrides)
        files = [(str(file), str(folder)) for folder in folders for file in suite.candidates_for(problem, folder)]
        if len({candidate_name(file) for file, _ in files}) < len(files):
            raise BadInputError(f"--candidate: two folders have a file of one name for {problem.name}; run them apart")
        if job.with_compile or not folders:
            jobs.append((own, None))
        elif not files:
            note(f"{problem.name} has no candidate, and counts as not solved")
        jobs += [(dataclasses.replace(own, candidate_file=file), folder) for file, folder in files]
    traced = [with_own_trace(own, str(number)) for number, (own, _) in enumerate(jobs, start=1)]
    return OpsRun(traced, timeout_s, True, len(problems), [folder for _, folder in jobs])


def _is_python_file(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file()


def _results_of(job: OpsJob, run: OpsRun) -> list[Result]:
    if run.is_suite:
        try:
            return run_apart(job, run.timeout_s)
        except KbenchError as error:  # one bad problem must not cost the rest
            rows = [PlannedRow(Path(job.target).stem, {"phase": phase}) for phase in PHASES[job.mode]]
            return [failed_row(job, row, str(error)) for row in rows]
    if job.candidate_file:
        return run_apart(job, run.timeout_s)
    from kbench.families.run import run_family
    from kbench.ops.family import OpsFamily
    from kbench.ops.load import sources_of

    return run_family(OpsFamily(sources_of(job), job))
