"""A trace's operator calls, grouped by name and recorded arguments, at the level where one would replay or cost them.

That level is the outermost `aten::` operator that does the work itself. Three kinds of operator are looked into: one
that only forwards (`aten::linear`, `aten::to`), one that runs again inside itself on other tensors (under autocast, or
for a DTensor), and one that is not torch's own. What such an operator does beside those inside it stays with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from kbench.trace import schema
from kbench.trace.columns import ARGUMENT_SEPARATOR, Integers, Mask
from kbench.trace.costs import FORWARDING
from kbench.trace.events import is_operator
from kbench.trace.host_work import outermost_places
from kbench.trace.intervals import counts, covered_by_group_ns, sums
from kbench.trace.process import Process
from kbench.trace.spans import NONE, Spans, enclosing, holds_any, looked_up

ARGUMENT_KEYS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_FORWARDS = FORWARDING | {
    f"aten::{name}"
    for name in (
        *("linear", "einsum", "tensordot"),
        *("to", "_to_copy", "type_as", "contiguous", "clone", "reshape", "flatten"),
    )
}
_SUBCLASS_DISPATCH = "PythonSubclass"
_BETWEEN_DEVICES = ("Memcpy HtoD", "Memcpy DtoH", "Memcpy PtoP", "Memcpy H2D", "Memcpy D2H", "Memcpy M2D", "Memcpy D2M")
_MOST_LEVELS = 32  # operators that lie deeper count with the one round them


@dataclass
class OperatorGroup:
    """The calls of one operator on equal arguments. No time is in two groups."""

    name: str
    args: dict[str, Any]  # those of ARGUMENT_KEYS that were recorded, as recorded; empty without record_shapes
    on_gpu: bool
    is_whole: bool = True  # False where operators inside it have groups of their own: a replay would run those too
    copies_between_devices: bool = False  # the arguments do not say where each tensor was
    calls: int = 0  # on a GPU, only those that launched something
    total_us: float = 0.0  # of all the calls: the time in which their work ran on the GPU, or else their CPU time
    kernels_us: dict[str, float] = field(default_factory=dict)  # on a GPU, the time of each kernel, by its name


@dataclass
class OperatorCalls:
    """The operators of a process that account for time. The columns of places are places in `operators`."""

    process: Process
    operators: Spans
    parents: Integers  # of an operator in one that was looked into
    is_counted: Mask
    of_work: Integers  # for each piece of device work, the counted operator that launched it
    outermost_of_work: Integers


def operator_groups(processes: Sequence[Process]) -> list[OperatorGroup]:
    """The groups of a trace file, the costliest first. Those of merged ranks are added together."""
    merged: dict[Any, OperatorGroup] = {}
    for process in processes:
        for group in groups_of(operator_calls(process)):
            key = (group.name, msgspec.json.encode(group.args), group.is_whole, group.copies_between_devices)
            if (first := merged.setdefault(key, group)) is not group:
                first.calls += group.calls
                first.total_us += group.total_us
                for name, time_us in group.kernels_us.items():
                    first.kernels_us[name] = first.kernels_us.get(name, 0) + time_us
    return sorted(merged.values(), key=lambda group: -group.total_us)


def operator_calls(process: Process) -> OperatorCalls:
    operators = process.host_ranges.where(is_operator)
    launched = np.flatnonzero(process.launch != NONE)
    launches = process.api_calls[process.launch[launched]]
    if process.on_gpu:
        operators = operators[holds_any(operators, launches)]
    is_open = operators.mask(lambda label: label.name in _FORWARDS or not label.name.startswith("aten::"))
    is_open |= _run_again_inside(operators)
    is_open |= holds_any(operators, process.host_ranges.where(lambda label: label.name == _SUBCLASS_DISPATCH))

    parents, is_counted = np.full(len(operators), NONE), np.zeros(len(operators), bool)
    of_work, outermost_of_work = np.full((2, len(process.launch)), NONE)
    pending = np.arange(len(operators))
    for depth in range(_MOST_LEVELS):
        level = pending[outermost_places(operators[pending])]
        is_counted[level] = True
        outer, pending = operators[level], pending[~is_counted[pending]]
        launchers = looked_up(level, enclosing(outer, launches))
        of_work[launched] = np.where(launchers == NONE, of_work[launched], launchers)
        if depth == 0:
            outermost_of_work[launched] = launchers
        parents[pending] = looked_up(level, enclosing(outer, operators[pending]))
        pending = pending[looked_up(is_open, parents[pending], False)]
        if not len(pending):
            break
        looks_deeper = looked_up(is_open, launchers, False)
        launched, launches = launched[looks_deeper], launches[looks_deeper]
    return OperatorCalls(
        process, operators, np.where(is_counted, parents, NONE), is_counted, of_work, outermost_of_work
    )


def groups_of(calls: OperatorCalls, chosen: Mask | None = None) -> list[OperatorGroup]:
    """The groups of the `chosen` operators, or of all, the costliest first."""
    operators, work, on_gpu = calls.operators, calls.process.device_work, calls.process.on_gpu
    count = len(operators)
    is_counted = calls.is_counted if chosen is None else calls.is_counted & chosen
    if on_gpu:
        own_ns = covered_by_group_ns(calls.of_work, work.start_ns, work.end_ns, count)
        is_counted = is_counted & (counts(calls.of_work, count) > 0)
    else:
        own_ns = np.maximum(0, operators.duration_ns - sums(calls.parents, operators.duration_ns, count))
    holds_others = counts(calls.parents, count) > 0
    crosses = counts(calls.of_work[work.mask(lambda label: label.name.startswith(_BETWEEN_DEVICES))], count) > 0

    name_numbers, names = operators.numbered(lambda label: label.name)
    keys = ((operators.arguments.astype(np.int64) * len(names) + name_numbers) * 2 + holds_others) * 2 + crosses
    places = np.flatnonzero(is_counted)
    _, firsts, numbers = np.unique(keys[places], return_index=True, return_inverse=True)
    groups = [
        OperatorGroup(
            names[name_numbers[first]],
            recorded_arguments(operators, first, ARGUMENT_KEYS),
            on_gpu,
            not holds_others[first],
            bool(crosses[first]),
            call_count,
            total_ns / 1e3,
        )
        for first, call_count, total_ns in zip(
            places[firsts].tolist(),
            counts(numbers, len(firsts)).tolist(),
            sums(numbers, own_ns[places], len(firsts)).tolist(),
            strict=True,
        )
    ]
    group_of_operator = np.full(count, NONE)
    group_of_operator[places] = numbers
    for name, number, _, total_ns in totals_by_name(work, looked_up(group_of_operator, calls.of_work)):
        if number != NONE:
            groups[number].kernels_us[name] = total_ns / 1e3
    return sorted(groups, key=lambda group: -group.total_us)


def totals_by_name(
    work: Spans, groups: Integers, duration_ns: Integers | None = None
) -> list[tuple[str, int, int, int]]:
    """For each name in each group: the name, the group, the number of events, and the sum of their times."""
    name_numbers, names = work.numbered(lambda label: label.name)
    pairs, numbers = np.unique(groups * len(names) + name_numbers, return_inverse=True)
    totals_ns = sums(numbers, work.duration_ns if duration_ns is None else duration_ns, len(pairs))
    return [
        (names[pair % len(names)], pair // len(names), count, total_ns)
        for pair, count, total_ns in zip(pairs.tolist(), np.bincount(numbers).tolist(), totals_ns.tolist(), strict=True)
    ]


def recorded_arguments(events: Spans, place: int, keys: tuple[str, ...]) -> dict[str, Any]:
    text = events.columns.argument_texts[events.columns.arguments[events.rows[place]]]
    recorded = zip(
        schema.ARGUMENT_KEYS.values(), text.decode(errors="replace").split(ARGUMENT_SEPARATOR.decode()), strict=False
    )
    return {key: msgspec.json.decode(value) for key, value in recorded if value and key in keys}


def _run_again_inside(in_lanes: Spans) -> Mask:
    order = np.argsort(in_lanes.label.astype(np.min_scalar_type(len(in_lanes.labels))), kind="stable")
    this, following = order[:-1], order[1:]
    runs_again = np.zeros(len(in_lanes), bool)
    runs_again[this] = (in_lanes.label[this] == in_lanes.label[following]) & (
        in_lanes.lane_start[following] < in_lanes.lane_end[this]
    )
    return runs_again
