"""Gives each piece of work to the call that launched it."""

import functools
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from kbench.trace.events import OPERATOR, Event, Trace, by_start
from kbench.trace.unlaunched import place_unlaunched

# A dispatcher operator, a C++ autograd node, or a kernel that Inductor generated: each counts whole. Other events of
# their category, such as "Torch-Compiled Region" or an autograd.Function, count only if they hold no event.
_OPERATOR_NAME = re.compile(r"\w+::[\w.]+|(graph_\d+_)?(cpp|triton)_\w+|torch::autograd::CppNode<.*>")
# torch.compile records these round its own guards and bytecode.
_BOOKKEEPING = frozenset(("TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper Prologue"))


@dataclass
class Call:
    """A named range on the host, and the work that it launched."""

    range: Event
    work: list[Event] = field(default_factory=list)
    api_calls: list[Event] = field(default_factory=list)
    doubtful_work: list[Event] = field(default_factory=list)  # with no launch record, and perhaps from this call

    @property
    def busy_ns(self) -> int:
        return union_ns(self.work)

    @property
    def sum_ns(self) -> int:
        return sum(event.duration_ns for event in self.work)

    @property
    def span_ns(self) -> int:
        return span_ns(self.work)

    def in_launch_order(self) -> list[Event]:
        return sorted(self.work, key=launch_order)


def launch_order(event: Event) -> tuple[int, int]:
    return event.correlation or 0, event.start_ns


class RangeIndex:
    """Finds the range in which a host event began: one on its own thread, or else on any."""

    def __init__(self, ranges: Sequence[Event], any_thread: bool = True) -> None:
        """`ranges` are in order of start, and do not nest within a thread."""
        self._ranges = ranges
        numbers_of: dict[int | str, list[int]] = defaultdict(list)
        for number, event in enumerate(ranges):
            numbers_of[event.tid].append(number)
        starts = [event.start_ns for event in ranges]
        self._on_any_thread = [(starts, list(range(len(ranges))))] if any_thread else []
        self._searches = {
            tid: [([starts[number] for number in numbers], numbers), *self._on_any_thread]
            for tid, numbers in numbers_of.items()
        }

    def number_of(self, event: Event) -> int | None:
        start_ns = event.start_ns
        for starts, numbers in self._searches.get(event.tid, self._on_any_thread):
            place = bisect_right(starts, start_ns) - 1
            if place >= 0 and start_ns <= self._ranges[numbers[place]].end_ns:
                return numbers[place]
        return None


def device_calls(trace: Trace, ranges: Iterable[Event]) -> list[Call]:
    """Join GPU work to its launch by correlation id, or else to the call whose ids enclose its own."""
    calls, index = _empty_calls(ranges)
    call_of = {}
    for api_call in trace.api_calls:
        if (number := index.number_of(api_call)) is not None:
            calls[number].api_calls.append(api_call)
            call_of[api_call.correlation] = calls[number]
    call_of.pop(None, None)
    for event in trace.device_work:
        if call := call_of.get(event.correlation):
            call.work.append(event)
    for event, numbers, is_certain in place_unlaunched(trace, [call.range for call in calls], index.number_of):
        for number in numbers:
            (calls[number].work if is_certain else calls[number].doubtful_work).append(event)
    return calls


def cpu_calls(trace: Trace, ranges: Iterable[Event]) -> list[Call]:
    return host_calls(host_kernels(trace), ranges)


def host_calls(kernels: Iterable[Event], ranges: Iterable[Event]) -> list[Call]:
    """Each kernel belongs to the range in which it began. On another thread, it counts until that range ends."""
    calls, index = _empty_calls(ranges)
    for kernel in kernels:
        if (number := index.number_of(kernel)) is not None:
            call = calls[number]
            is_left_running = kernel.tid != call.range.tid and kernel.end_ns > call.range.end_ns
            call.work.append(msgspec.structs.replace(kernel, end_ns=call.range.end_ns) if is_left_running else kernel)
    return calls


def launching_operators(trace: Trace, work: Sequence[Event]) -> dict[int, Event]:
    """By the position of each piece of `work`, the outermost operator behind it. A CPU operator is its own."""
    if not trace.device_work:
        return {operator.position: operator for operator in work}
    operators = [kernel for kernel in host_kernels(trace) if is_operator_name(kernel.name)]
    index = RangeIndex(operators, any_thread=False)
    launch_of = {api_call.correlation: api_call for api_call in trace.api_calls}
    operator_of = {}
    for event in work:
        launch = launch_of.get(event.correlation)
        if launch and (number := index.number_of(launch)) is not None:
            operator_of[event.position] = operators[number]
    return operator_of


def host_kernels(trace: Trace) -> list[Event]:
    """The CPU's kernels, in order: the outermost operators, and any other event that has none inside it."""
    kernels: list[Event] = []
    operator_end_ns: dict[int | str, int] = {}  # by thread
    latest_other: dict[int | str, Event] = {}
    wrappers = set()
    for event in by_start(trace.host_ranges):
        if event.start_ns < operator_end_ns.get(event.tid, -1):
            continue
        if (other := latest_other.pop(event.tid, None)) and event.start_ns < other.end_ns:
            wrappers.add(other.position)
        if event.cat == OPERATOR and event.name not in _BOOKKEEPING:
            kernels.append(event)
            if is_operator_name(event.name):
                operator_end_ns[event.tid] = event.end_ns
            else:
                latest_other[event.tid] = event
    return [kernel for kernel in kernels if kernel.position not in wrappers]


@functools.lru_cache(maxsize=4096)
def is_operator_name(name: str) -> bool:
    return _OPERATOR_NAME.fullmatch(name) is not None


def union_ns(events: Iterable[Event]) -> int:
    """The time during which at least one of `events` ran."""
    total_ns = 0
    covered_to_ns = None
    for event in sorted(events, key=attrgetter("start_ns")):
        start_ns, end_ns = event.start_ns, event.end_ns
        if covered_to_ns is None or start_ns > covered_to_ns:
            covered_to_ns = start_ns
        if end_ns > covered_to_ns:
            total_ns += end_ns - covered_to_ns
            covered_to_ns = end_ns
    return total_ns


def span_ns(events: Sequence[Event]) -> int:
    return max(map(attrgetter("end_ns"), events), default=0) - min(map(attrgetter("start_ns"), events), default=0)


def outermost_ranges(ranges: Iterable[Event]) -> list[Event]:
    outermost = []
    end_on_thread: dict[int | str, int] = {}
    for event in by_start(ranges):
        if event.end_ns > end_on_thread.get(event.tid, -1):
            outermost.append(event)
            end_on_thread[event.tid] = event.end_ns
    return outermost


def _empty_calls(ranges: Iterable[Event]) -> tuple[list[Call], RangeIndex]:
    outermost = outermost_ranges(ranges)
    return [Call(event) for event in outermost], RangeIndex(outermost)
