"""One whole capture, tried again if records go missing."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kbench.errors import BadInputError, KbenchError
from kbench.timing import profiler
from kbench.timing.devices.device import Device, LostRecordsError
from kbench.timing.native.watch import NativeWork, watching
from kbench.timing.runner import Runner
from kbench.trace.attribute import Call
from kbench.trace.events import ANNOTATION, Trace, by_start
from kbench.trace.read import parse_trace

ATTEMPTS = 4
_SLOW_LEAD_IN_US = 5000


class Block(NamedTuple):
    """Calls `first` onwards of a runner's rotation."""

    runner: Runner
    first: int
    size: int
    range_name: str = "kbench call"
    leads_in: bool = True


@dataclass
class Recording[Calls]:
    content: bytes  # Kineto's JSON
    trace: Trace
    calls: Calls
    retries: int


def capture_whole[Calls](
    device: Device,
    work: Callable[[], object],
    find_calls: Callable[[Trace], Calls],
    way_out: str,
    in_detail: bool = False,
    all_threads: bool = False,
) -> Recording[Calls]:
    """Runs `work` under Kineto until `find_calls` raises no LostRecordsError."""

    def padded_work(attempt: int) -> None:
        device.pad_capture(attempt)
        work()
        device.pad_capture(attempt)

    for attempt in range(ATTEMPTS):
        content = profiler.capture(device, functools.partial(padded_work, attempt), in_detail, all_threads)
        try:
            trace = parse_trace(content, "Kineto's capture")
        except BadInputError as error:
            raise KbenchError(f"{error}; is the temporary folder full?") from error
        try:
            return Recording(content, trace, find_calls(trace), attempt)
        except LostRecordsError as error:
            problem = str(error)
    cause = device.why_records_get_lost(way_out)
    raise KbenchError(f"Kineto lost records in {ATTEMPTS} captures running: {problem}. {cause}")


def record(
    device: Device,
    blocks: Sequence[Block],
    way_out: str,
    ignored_threads: Collection[int | str] = (),
    in_detail: bool = False,
    after_block: Callable[[], object] = lambda: None,
) -> Recording[dict[Runner, list[Call]]]:
    """The calls of each runner in `blocks`."""
    native_work = NativeWork.joined(block.runner.native_work for block in blocks)
    first = blocks[0]
    # A slow lead-in on the host would only add events to read. A GPU needs it after the profiler's slow start.
    if device.runs_kernels_on_host and first.leads_in and first.runner.call_us > _SLOW_LEAD_IN_US:
        first.runner.lead_in(first.first)
        blocks = [first._replace(leads_in=False), *blocks[1:]]

    def run_blocks() -> None:
        for block in blocks:
            if block.leads_in:
                block.runner.lead_in(block.first)
            block.runner.call_in_ranges(block.first, block.size, block.range_name)
            after_block()

    def find_calls(trace: Trace) -> dict[Runner, list[Call]]:
        if ignored_threads:
            trace.host_ranges = [event for event in trace.host_ranges if event.tid not in ignored_threads]
        if device.runs_kernels_on_host:
            _mark_python_functions(trace)
        return _calls_of_blocks(device, trace, blocks)

    with watching(native_work):
        return capture_whole(device, run_blocks, find_calls, way_out, in_detail, native_work.uses_other_threads)


def _mark_python_functions(trace: Trace) -> None:
    """An autograd.Function's event holds Python, so it is no kernel even when it holds no other event."""
    names, classes = set[str](), torch.autograd.Function.__subclasses__()
    for function in classes:  # the list grows as it is walked
        names |= {function.__name__, f"{function.__name__}Backward"}
        classes += function.__subclasses__()
    for event in trace.host_ranges:
        if event.name in names:
            event.cat = ANNOTATION


def _calls_of_blocks(device: Device, trace: Trace, blocks: Sequence[Block]) -> dict[Runner, list[Call]]:
    keys = [
        (block.runner, number % len(block.runner.case.inputs))
        for block in blocks
        for number in range(block.first, block.first + block.size)
    ]
    range_names = {block.range_name for block in blocks}
    ranges = by_start(event for event in trace.host_ranges if event.name in range_names)
    if len(ranges) != len(keys):
        raise LostRecordsError(f"{len(ranges):,} of {len(keys):,} calls were recorded")
    for event in ranges:
        event.cat = ANNOTATION  # a light range is filed among the operators, where an empty one would count as work
    calls_of: dict[Runner, list[Call]] = {}
    for (runner, _), call in zip(keys, device.calls_in(trace, ranges, keys), strict=True):
        calls_of.setdefault(runner, []).append(call)
    for calls in calls_of.values():
        busy = sum(bool(call.work) for call in calls)
        if not device.runs_kernels_on_host and 0 < busy < len(calls):  # a launch and its kernel can vanish together
            raise LostRecordsError(f"only {busy:,} of {len(calls):,} calls show any GPU work")
    return calls_of
