"""Records shapes, modules and allocations in one extra call, since recording them would slow a timed call."""

import bisect
import contextlib
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from kbench.timing.devices.device import Device
from kbench.timing.recording import Block, record
from kbench.timing.runner import Runner
from kbench.trace.attribute import launching_operators
from kbench.trace.costs import FORWARDING, JOINING, Cost, cost_of
from kbench.trace.events import Event, Trace, by_start
from kbench.trace.repair import decode_json

MODULE_PREFIX, PHASE_PREFIX = "module ", "phase "  # of the names of ranges
_BACKWARD_NODE_PREFIX = "autograd::engine::evaluate_function: "
_NODE_NUMBER = "Sequence number"
_TYPE_OF_SIZE = {2: "float16", 4: "float32", 8: "float64"}
_SMALLEST_GPU_BLOCK_BYTES = 512

_Label = tuple[Event, str | None]  # a range, and the name that it gives to what begins in it


@dataclass(frozen=True)
class Launch:
    """One kernel of the call. Kernels of one operator call share `operator_id`, and its whole `cost`."""

    kernel: str
    operator: str | None
    operator_id: int
    module: str | None
    cost: Cost | None
    phase: str | None = None


@dataclass(frozen=True)
class Anatomy:
    launches: list[Launch]
    peak_allocated_bytes: int  # beyond what was allocated before the call


def dissect(runner: Runner, root: torch.nn.Module | None, ignored_threads: Collection[int | str] = ()) -> Anatomy:
    """With no `root` there are no module names: hooks would make a compiled model compile again."""
    device = runner.device
    block = Block(runner, 0, 1, leads_in=False)
    with _module_ranges(root) if root is not None else contextlib.nullcontext():
        recording = record(device, [block], "pass --no-profile", ignored_threads, in_detail=True)
    trace, [call] = recording.trace, recording.calls[runner]
    events = decode_json(recording.content, dict[str, Any])["traceEvents"]
    work = call.in_launch_order()
    operator_of = launching_operators(trace, work)
    operators = by_start({operator.position: operator for operator in operator_of.values()}.values())
    launch_of = {api_call.correlation: api_call for api_call in call.api_calls}
    sources = [operator_of.get(event.position) or launch_of.get(event.correlation, call.range) for event in work]
    module_labels = _labels(trace, MODULE_PREFIX)
    modules = _innermost(module_labels + _backward_labels(trace, module_labels, events, call.range), sources)
    phases, costs = by_start(event for event, _ in _labels(trace, PHASE_PREFIX)), _costs(trace, operators, events)
    changes = _memory_changes(events, call.range, device)
    costs |= {op.position: _joining_cost(events[op.position], changes) for op in operators if op.name in JOINING}
    launches = [
        Launch(
            event.name,
            source.name if event.position in operator_of else None,
            source.position,
            modules.get(source.position),
            costs.get(source.position),
            _phase_of(source, phases),
        )
        for event, source in zip(work, sources, strict=True)
    ]
    return Anatomy(launches, max(itertools.accumulate((change for _, change in changes), initial=0)))


@contextlib.contextmanager
def _module_ranges(root: torch.nn.Module) -> Iterator[None]:
    """Marks each module's call in the trace. The hooks are global: a module's own would turn off fast paths."""
    names = {id(module): _shared_name(name, module) for name, module in root.named_modules()}
    open_ranges: list[record_function] = []

    def enter(module: torch.nn.Module, _: Any) -> None:
        if names.get(id(module)):
            open_ranges.append(record_function(MODULE_PREFIX + names[id(module)]).__enter__())

    def leave(module: torch.nn.Module, *_: Any) -> None:
        if names.get(id(module)):
            open_ranges.pop().__exit__(None, None, None)

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield


def _shared_name(name: str, module: torch.nn.Module) -> str:
    """Repeated layers share a name, and so a row, as in layers.*.mlp.0. A leaf keeps its own number."""
    is_leaf = next(module.children(), None) is None
    return re.sub(r"(?<![^.])\d+(?=\.)" if is_leaf else r"(?<![^.])\d+(?![^.])", "*", name)


def _labels(trace: Trace, prefix: str) -> list[_Label]:
    return [(event, event.name.removeprefix(prefix)) for event in trace.host_ranges if event.name.startswith(prefix)]


def _phase_of(source: Event, phases: Sequence[Event]) -> str | None:
    """A phase lasts until the next one begins, so that none of a step's work is left out."""
    begun = [phase for phase in phases if phase.start_ns <= source.start_ns] or phases[:1]
    return begun[-1].name.removeprefix(PHASE_PREFIX) if begun else None


def _backward_labels(trace: Trace, modules: list[_Label], events: list[dict[str, Any]], call: Event) -> list[_Label]:
    """Each node of the backward pass belongs to the module that made it, whose operator has the node's number."""
    nodes = by_start(event for event in trace.host_ranges if event.name.startswith(_BACKWARD_NODE_PREFIX))
    if not nodes:
        return []

    def number_of(event: Event) -> int | None:
        return events[event.position].get("args", {}).get(_NODE_NUMBER)

    numbered = (event for event in trace.host_ranges if event.tid == call.tid and number_of(event) is not None)
    forward = by_start(event for event in numbered if not events[event.position]["args"].get("Fwd thread id"))
    module_of = _innermost(modules, forward)
    # Operators show the number of the next node until one of them makes it, so the last one counts.
    maker = {number_of(event): module_of.get(event.position) for event in forward}
    labels: list[_Label] = []
    for node in nodes:
        # A node that stores a weight's gradient has no number, and follows the one that computed it.
        follows_on = number_of(node) is None and labels
        labels.append((node, labels[-1][1] if follows_on else maker.get(number_of(node))))
    return labels


def _innermost(labels: Sequence[_Label], events: Sequence[Event]) -> dict[int, str | None]:
    """By position. Only time counts, not the thread: on a GPU, backward runs on its own while the caller waits."""
    label_of = {label_range.position: label for label_range, label in labels}
    found, open_ranges = {}, list[Event]()
    for event in by_start([*(label_range for label_range, _ in labels), *events]):
        while open_ranges and open_ranges[-1].end_ns <= event.start_ns:
            open_ranges.pop()
        if event.position in label_of:
            open_ranges.append(event)
        if open_ranges:
            found[event.position] = label_of[open_ranges[-1].position]
    return found


def _costs(trace: Trace, operators: Sequence[Event], events: list[dict[str, Any]]) -> dict[int, Cost | None]:
    ordered = by_start(trace.host_ranges)
    place_of = {event.position: place for place, event in enumerate(ordered)}
    costs = {}
    for operator in operators:
        cost, place = cost_of(operator.name, events[operator.position]["args"]), place_of[operator.position] + 1
        is_product = operator.name in FORWARDING or (cost and cost.flops)
        while is_product and place < len(ordered) and ordered[place].start_ns < operator.end_ns:
            # Under autocast, only an inner operator shows the type that is computed in.
            inner = cost_of(ordered[place].name, events[ordered[place].position]["args"])
            if inner and inner.flops and (cost is None or (inner.flops == cost.flops and inner.dtype != cost.dtype)):
                cost = inner
            place += 1
        costs[operator.position] = cost
    return costs


def _joining_cost(operator: dict[str, Any], memory_changes: Sequence[tuple[float, int]]) -> Cost | None:
    """Of a concatenation, as when a KV cache grows. A trace gives a list no type, but the output's size shows it."""
    start_us, end_us = operator["ts"], operator["ts"] + operator["dur"]
    first, last = (bisect.bisect(memory_changes, edge) for edge in ((start_us, -math.inf), (end_us, math.inf)))
    output_bytes = max((change for _, change in memory_changes[first:last]), default=0)
    values = sum(map(math.prod, operator["args"].get("Input Dims", [[]])[0]))
    for item_bytes, dtype in _TYPE_OF_SIZE.items():
        is_its_size = 0 <= output_bytes - values * item_bytes < _SMALLEST_GPU_BLOCK_BYTES  # a GPU rounds it up
        if is_its_size and values * item_bytes > 2 * _SMALLEST_GPU_BLOCK_BYTES:
            return Cost(0, 2 * values * item_bytes, dtype)
    return None


def _memory_changes(events: list[dict[str, Any]], call_range: Event, device: Device) -> list[tuple[float, int]]:
    """The time of each allocation and free in the call, and its bytes."""
    start_us = events[call_range.position]["ts"]
    return sorted(
        (event["ts"], event["args"]["Bytes"])
        for event in events
        if event.get("name") == "[memory]"
        and start_us <= event["ts"] <= start_us + call_range.duration_ns / 1e3
        and event["args"]["Device Type"] in device.memory_event_types
    )
