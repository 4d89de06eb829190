"""Which of a trace's operators to replay. Imports no torch."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from kbench.errors import BadInputError
from kbench.files import PathLike
from kbench.trace.devices import device_names
from kbench.trace.operators import OperatorGroup, operator_groups
from kbench.trace.process import read_processes

WANTED_SHARE, MOST_ROWS = 0.95, 50


def replayable_groups(trace: PathLike) -> tuple[list[OperatorGroup], str]:
    """All of a trace's, the costliest first, and what they ran on. Refuses a trace with nothing to rebuild."""
    if Path(trace).is_dir():
        raise BadInputError(f"{trace} is a folder; give one trace in it, such as the straggler's")
    processes = read_processes(trace)
    groups = [group for group in operator_groups(processes) if group.total_us > 0]
    if not groups:
        raise BadInputError(
            f"{trace} has no operator that did any work; record the host too, with ProfilerActivity.CPU, "
            "and without CUDA graphs"
        )
    if not any(group.args for group in groups):
        raise BadInputError(f"{trace} has no shapes; record it with torch.profiler.profile(record_shapes=True)")
    return groups, ", ".join(dict.fromkeys(name for process in processes for name in device_names(process)))


def costliest(groups: Sequence[OperatorGroup], count: int | None) -> Sequence[OperatorGroup]:
    """By default, as many as hold nearly all of the time."""
    if count is None:
        sums_us = list(itertools.accumulate(group.total_us for group in groups))
        count = min(MOST_ROWS, 1 + sum(sum_us < WANTED_SHARE * sums_us[-1] for sum_us in sums_us))
    return groups[:count]
