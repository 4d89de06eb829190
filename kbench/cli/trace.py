"""`kbench trace`."""

import contextlib
import re
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.output import Output, json_option, markdown_option, prints_to_stderr
from kbench.cli.values import POSITIVE, top_option
from kbench.compare.kernel_diff import is_per_call, kernel_changes
from kbench.errors import BadInputError
from kbench.report.kernel_diff import changes_table, signed_time_text
from kbench.report.trace import survey_text
from kbench.results.result import Result
from kbench.trace.survey import survey
from kbench.units import counted


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--range", "range_name", metavar="NAME", help="The annotation that is one call.  [default: ProfilerStep]")
@click.option("--kernel", metavar="REGEX", help="Count only the kernels whose whole name holds a match.")
@click.option("--bytes", "call_bytes", type=POSITIVE, help="Bytes that a call moves, for bandwidth.")
@click.option("--diff", is_flag=True, help="List the kernels that appeared, went or changed between two files.")
@click.option("--open", "show", is_flag=True, help="Show the file in Perfetto's UI, served on loopback until Ctrl-C.")
@top_option
@json_option
@markdown_option
def command(
    files: Sequence[Path],
    diff: bool,
    show: bool,
    top: int,
    kernel: str | None,
    range_name: str | None,
    call_bytes: int | None,
    **options: Any,
) -> None:
    """The kernel table of Kineto traces (.json or .json.gz), whoever recorded them."""
    output = Output.parse(options, files)
    if (diff or show) and (len(files) != 1 + diff or (diff and show)):
        raise BadInputError("--diff takes two files, and --open one")
    try:
        pattern = re.compile(kernel) if kernel else None
    except re.error as error:
        raise BadInputError(f"--kernel is not a regular expression: {error}") from error
    with prints_to_stderr():
        surveys = [entry for file in files for entry in survey(file, range_name, pattern, call_bytes)]
    results = [entry.result for entry in surveys]
    if not diff:
        output.publish(results, [survey_text(entry, top, output.markdown) for entry in surveys])
    elif len(surveys) == 2:
        output.publish(results, _diff_text(results[:1], results[1:], top, output.markdown))
    else:
        raise BadInputError("--diff: a trace holds several cases; choose one, as in --range 'call: kbench'")
    if show:
        _show(files[0])


def _diff_text(base: Sequence[Result], new: Sequence[Result], top: int, markdown: bool) -> list[str]:
    changes = kernel_changes(base, new)
    if not changes:
        return ["No kernel appeared, went, or changed by over 1%."]
    scope = "per call" if is_per_call(base, new) else "over the whole traces"
    total = signed_time_text(sum(change.effect_us for change in changes))
    shown = f"; the {top} with most effect" if len(changes) > top else ""
    return [
        f"Kernel time {scope}: {total} from {counted(len(changes), 'kernel')}{shown}.",
        changes_table(changes[:top], markdown),
    ]


def _show(file: Path) -> None:
    from kbench.trace.viewer import TraceServer

    with TraceServer(file) as server, contextlib.suppress(KeyboardInterrupt):
        click.echo(f"\nShowing the trace at {server.url} until Ctrl-C", err=True)
        threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()  # some browsers block
        server.serve_forever()
