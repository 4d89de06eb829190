"""One whole capture of blocks of calls, retried if records go missing."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbench.errors import BadInputError, KbenchError
from kbench.timing import profiler
from kbench.timing.device import Device, LostRecordsError
from kbench.timing.runner import Runner
from kbench.trace.attribute import Call
from kbench.trace.events import Trace, by_start
from kbench.trace.read import parse_trace

ATTEMPTS = 4
_LONG_CALL_US = 5000
_CALL_RANGE = "kbench call"
_OUTER_PROFILERS = {
    "NSYS_PROFILING_SESSION_ID": "nsys",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "ncu",
    "ROCP_TOOL_LIBRARIES": "rocprof",
}


class Block(NamedTuple):
    """Calls `first` onwards of a runner's rotation."""

    runner: Runner
    first: int
    size: int
    range_name: str = _CALL_RANGE


@dataclass
class Recording:
    content: bytes
    trace: Trace
    calls: dict[Runner, list[Call]]
    retries: int


def record(device: Device, blocks: Sequence[Block], in_detail: bool = False) -> Recording:
    # A long lead-in on the CPU would only add events to read. A GPU needs it after the profiler's slow start.
    leads_in_first = not device.is_asynchronous and blocks[0].runner.call_us > _LONG_CALL_US
    for attempt in range(ATTEMPTS):
        if leads_in_first:
            blocks[0].runner.lead_in(blocks[0].first)
        content = profiler.capture(device, functools.partial(_run, device, blocks, attempt, leads_in_first), in_detail)
        try:
            trace = parse_trace(content, "Kineto's capture")
        except BadInputError as error:
            raise KbenchError(f"{error}; is the temporary folder full?") from error
        try:
            return Recording(content, trace, _whole_calls(device, trace, blocks), attempt)
        except LostRecordsError as error:
            problem = str(error)
    raise KbenchError(f"Kineto lost records in {ATTEMPTS} captures running: {problem}. {_likely_cause(device)}")


def _whole_calls(device: Device, trace: Trace, blocks: Sequence[Block]) -> dict[Runner, list[Call]]:
    keys = [
        (block.runner, number % len(block.runner.case.inputs))
        for block in blocks
        for number in range(block.first, block.first + block.size)
    ]
    range_names = {block.range_name for block in blocks}
    ranges = by_start(event for event in trace.host_ranges if event.name in range_names)
    if len(ranges) != len(keys):
        raise LostRecordsError(f"{len(ranges):,} of {len(keys):,} calls were recorded")
    calls_of: dict[Runner, list[Call]] = {}
    for (runner, _), call in zip(keys, device.calls_in(trace, ranges, keys), strict=True):
        calls_of.setdefault(runner, []).append(call)
    for calls in calls_of.values():
        busy = sum(bool(call.work) for call in calls)
        if device.is_asynchronous and 0 < busy < len(calls):  # a launch and its kernel can vanish together
            raise LostRecordsError(f"only {busy:,} of {len(calls):,} calls show any GPU work")
    return calls_of


def _run(device: Device, blocks: Sequence[Block], attempt: int, first_has_led_in: bool) -> None:
    device.pad_capture(attempt)
    for number, (runner, first, size, range_name) in enumerate(blocks):
        if number or not first_has_led_in:
            runner.lead_in(first)
        runner.call_in_ranges(first, size, range_name)
    device.pad_capture(attempt)


def _likely_cause(device: Device) -> str:
    if not device.is_asynchronous:
        return "Does the measured code start or stop a profiler of its own?"
    for variable, tool in _OUTER_PROFILERS.items():
        if variable in os.environ:
            return f"This process runs under {tool}, and a GPU takes one profiler at a time: pass --no-profile."
    return (
        "Likely causes: another GPU profiler (under nsys or ncu, pass --no-profile), a driver that refuses "
        "profiling, or many earlier captures in this process. `kbench doctor` tests a fresh one."
    )
