"""`kbench ops --from-trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from kbench.cli.output import Output, check_output_path
from kbench.cli.timing_options import parse_timing, trace_lines
from kbench.cli.values import Options, option_group
from kbench.errors import BadInputError, KbenchError
from kbench.files import write_whole
from kbench.ops.replay.choose import MOST_ROWS, WANTED_SHARE, costliest, replayable_groups
from kbench.report.ops import measured_or_failed, ops_warning_lines
from kbench.report.replay import replay_sections
from kbench.timing.settings import Settings
from kbench.trace.operators import OperatorGroup
from kbench.units import counted

replay_options = option_group(
    click.option(
        "--from-trace", metavar="TRACE", help="Rebuild and time its costliest operators, instead of a TARGET."
    ),
    click.option(
        "--top",
        type=click.IntRange(min=1),
        help=f"How many of them.  [default: {WANTED_SHARE:.0%} of the time, up to {MOST_ROWS}]",
    ),
    click.option("--write", metavar="FILE.py", help="Write one of them as a benchmark, and time nothing."),
    click.option("--row", type=click.IntRange(min=1), help="The one to write, by its # in the table.  [default: 1]"),
)
_FLAGS_OF_A_TARGET = {
    **{"target": "a TARGET", "candidates": "--candidate", "overrides": "--set", "mode": "--mode"},
    **{"tolerance": "--tolerance", "with_compile": "--compile"},
}


@dataclass(frozen=True)
class ReplayRun:
    trace: str
    timing: Settings
    top: int | None
    write: str | None
    row: int


def check_no_replay_flags(options: Options) -> None:
    for name in ("top", "write", "row"):
        if options[name] is not None:
            raise BadInputError(f"--{name} needs --from-trace")


def run_replay(options: Options) -> None:
    run = _parse(options)
    output = Output.parse(options, [run.trace, *filter(None, [options["trace_url"]])])
    groups, device_name = replayable_groups(run.trace)
    if run.write:
        _write(run, run.write, groups)
        output.say(f"Wrote {run.write}. Add your kernel to its candidates, and run: kbench ops {run.write}")
    else:
        _time(run, groups, device_name, output)


def _write(run: ReplayRun, path: str, groups: Sequence[OperatorGroup]) -> None:
    if run.row > len(groups):
        raise BadInputError(f"--row {run.row}: {run.trace} has {counted(len(groups), 'row')}")
    from kbench.ops.replay.isolated import written_source

    write_whole(path, written_source(groups, run.row - 1, run.timing).encode())


def _time(run: ReplayRun, groups: Sequence[OperatorGroup], device_name: str, output: Output) -> None:
    from kbench.ops.replay.isolated import replay

    results = replay(groups, len(costliest(groups, run.top)), device_name, run.timing)
    sections = replay_sections(results, sum(group.total_us for group in groups), output.markdown)
    rebuilt = measured_or_failed(results)
    try:
        output.publish(rebuilt, [*sections, *trace_lines(run.timing.trace, rebuilt)], with_warnings=False)
    finally:
        for line in ops_warning_lines(results, lambda result: f"#{results.index(result) + 1} {result.name}"):
            click.echo(line, err=True)
    if not rebuilt:
        raise KbenchError("none of these operators could be rebuilt")


def _parse(options: Options) -> ReplayRun:
    for name, flag in _FLAGS_OF_A_TARGET.items():
        if options[name] not in (None, (), "forward"):
            raise BadInputError(f"--from-trace does not go with {flag}; --write an operator to a file, and run that")
    if write := options["write"]:
        check_output_path(write, "--write")
        if Path(write).suffix != ".py":
            raise BadInputError(f"--write {write}: the name must end in .py")
        if Path(write).exists():  # it may hold the user's kernel by now
            raise BadInputError(f"--write {write}: that file exists; remove it, or choose another name")
        if options["json_path"] or options["save"]:
            raise BadInputError("--write times nothing, so there are no results for --json or --save")
    elif options["row"]:
        raise BadInputError("--row needs --write")
    return ReplayRun(options["from_trace"], parse_timing(options, "ops"), options["top"], write, options["row"] or 1)
