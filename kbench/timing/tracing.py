"""The Chrome trace of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbench.errors import KbenchError
from kbench.files import PathLike
from kbench.report.results import row_labels
from kbench.results.result import TRACE_NOT_WRITTEN, Notice, Result
from kbench.trace.attribute import Call
from kbench.trace.write import Capture, Warmup, write_trace

NOT_RUN = (0, 0)  # as the warmup of a row that has nothing to show in a trace


class CapturedCalls(NamedTuple):
    content: bytes  # of the capture, which other cases may share
    calls: Sequence[Call]
    label: str | None = None  # by default, that of the result's row


@dataclass
class Timed:
    """A result, and what a trace of it needs."""

    result: Result
    warmup_unix_ns: tuple[int, int]
    captured: list[CapturedCalls]


def export_trace(path: PathLike, timed: Sequence[Timed], labels: Sequence[str] = ()) -> None:
    """A failure to write becomes a warning: a full disk must not cost the user the figures too."""
    if not timed:
        return
    results = [entry.result for entry in timed]
    captures: dict[int, Capture] = {}
    warmups = []
    for entry, row_label in zip(timed, labels or row_labels(results)[1], strict=True):
        warmups.append(Warmup(row_label, *entry.warmup_unix_ns))
        for content, calls, label in entry.captured:
            captures.setdefault(id(content), Capture(content, {})).calls[label or row_label] = calls
    try:
        write_trace(path, list(captures.values()), warmups, results)
    except KbenchError as error:
        cause = str(error).rpartition(": ")[2]  # without the path, which a stored result must not hold
        for result in results:
            result.warnings.append(Notice(TRACE_NOT_WRITTEN, f"the trace could not be written: {cause}"))
