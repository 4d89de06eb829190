"""What recording costs on the host, measured inside each capture, and how much of that falls in each kernel."""

import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from kbench.results.statistics import median
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.recording import Block
from kbench.timing.runner import Runner
from kbench.trace.attribute import Call
from kbench.trace.events import Event, Trace

_RANGE_NAME = "kbench calibration"
_CALLS = 5
_GRU_STEPS, _GRU_WIDTH = 4, 4
_NATIVE_CALLS = 8


class CallCost(NamedTuple):
    """What recording added to one call."""

    in_kernels_ns: list[float]  # for each piece of its work
    total_ns: float
    events: int = 0


class EventCounter:
    """Counts the events that start inside another one."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._starts_ns: defaultdict[int | str, list[int]] = defaultdict(list)
        for event in events:
            self._starts_ns[event.tid].append(event.start_ns)
        for starts_ns in self._starts_ns.values():
            starts_ns.sort()

    def from_start_of(self, event: Event) -> int:
        """On its own thread, itself included."""
        starts_ns = self._starts_ns[event.tid]
        return bisect_left(starts_ns, event.end_ns) - bisect_left(starts_ns, event.start_ns)

    def during(self, call: Call) -> int:
        """On the threads that worked for the call."""
        threads = {call.range.tid, *(event.tid for event in call.work)}
        return sum(
            bisect_left(self._starts_ns[tid], call.range.end_ns)
            - bisect_left(self._starts_ns[tid], call.range.start_ns)
            for tid in threads
        )


@dataclass(frozen=True)
class RecordingCosts:
    range_ns: float  # the range round a call
    event_ns: float  # an event that torch records
    native_ns: float = 0.0  # an event that kbench adds round native code
    inside_native_ns: float = 0.0  # the part of that which lies inside the event

    def in_trace(self, trace: Trace, native_names: Collection[str]) -> Callable[[Call], CallCost]:
        """A function that gives the cost of each call in `trace`."""
        events = EventCounter(trace.host_ranges)
        natives = EventCounter(event for event in trace.host_ranges if event.name in native_names)
        native_extra_ns = self.native_ns - self.event_ns

        def in_kernel_ns(kernel: Event) -> float:
            cost_ns = max(0, events.from_start_of(kernel) - 1) * self.event_ns
            if not native_names:
                return cost_ns
            is_native = kernel.name in native_names
            nested_natives = max(0, natives.from_start_of(kernel) - is_native)
            return cost_ns + nested_natives * native_extra_ns + is_native * self.inside_native_ns

        def cost_of(call: Call) -> CallCost:
            event_count = events.during(call) - 1  # less the call's own range
            total_ns = self.range_ns + event_count * self.event_ns + natives.during(call) * native_extra_ns
            return CallCost([in_kernel_ns(kernel) for kernel in call.work], total_ns, event_count)

        return cost_of


class Calibration:
    """Times three known calls with and without the profiler: an empty one, nested operators, and native calls."""

    def __init__(self, device: Device, with_native_calls: bool) -> None:
        self._empty = Runner(Case(name="calibration", fn=_nothing), device)
        self._nested = Runner(_nested_operators(), device)
        self._native = Runner(Case(name="calibration", fn=_native_calls, inputs=[(np.zeros(1),)]), device)
        self._runners = [self._empty, self._nested]
        if with_native_calls:
            self._native.find_native_work()
            self._runners.append(self._native)
        self._wall_ns: dict[Runner, float] = {}
        self._history: list[RecordingCosts] = []

    def blocks(self) -> list[Block]:
        """To add to a capture. Their unprofiled times are taken now."""
        for runner in self._runners:
            runner.warm(0, _CALLS)
            self._wall_ns[runner] = median(runner.wall_times_us(0, _CALLS)) * 1e3
        # A few more calls come first, in place of a lead-in, which would fill the capture with events.
        return [Block(runner, 0, 2 + _CALLS, _RANGE_NAME, leads_in=False) for runner in self._runners]

    def take_costs(self, calls_of: dict[Runner, list[Call]], trace: Trace) -> RecordingCosts:
        """Removes its own calls from `calls_of`. The costs are the medians over all captures so far."""
        own = {runner: calls_of.pop(runner)[-_CALLS:] for runner in self._runners}
        self._history.append(self._costs_in(own, trace))
        return RecordingCosts(*map(median, zip(*(vars(costs).values() for costs in self._history), strict=True)))

    def _costs_in(self, own: Mapping[Runner, list[Call]], trace: Trace) -> RecordingCosts:
        def slowdown_ns(runner: Runner) -> float:
            return median([call.range.duration_ns for call in own[runner]]) - self._wall_ns[runner]

        range_ns = max(0.0, slowdown_ns(self._empty))
        last = own[self._nested][-1].range
        event_count = sum(e.tid == last.tid and last.start_ns < e.start_ns < last.end_ns for e in trace.host_ranges)
        event_ns = max(0.0, slowdown_ns(self._nested) - range_ns) / event_count
        if self._native not in own:
            return RecordingCosts(range_ns, event_ns)
        native_ns = max(0.0, slowdown_ns(self._native) - range_ns) / _NATIVE_CALLS
        inside_ns = median([event.duration_ns for call in own[self._native] for event in call.work])
        return RecordingCosts(range_ns, event_ns, max(native_ns, inside_ns), inside_ns)


def _nothing() -> None:
    """The call whose profiled time is the cost of the range round it."""


def _native_calls(array: np.ndarray) -> None:
    for _ in range(_NATIVE_CALLS):
        array.__len__()  # a native method that does next to nothing


@functools.cache
def _nested_operators() -> Case:
    """One operator that holds some hundred tiny ones of many kinds: views, products and pointwise."""
    with torch.inference_mode(False):
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
        gates = 3 * _GRU_WIDTH
        weights = [zeros(gates, _GRU_WIDTH), zeros(gates, _GRU_WIDTH), zeros(gates), zeros(gates)]
        steps, state = zeros(_GRU_STEPS, 1, _GRU_WIDTH), zeros(1, 1, _GRU_WIDTH)
    return Case(name="calibration", fn=torch.gru, inputs=[(steps, state, weights, True, 1, 0.0, False, False, False)])
