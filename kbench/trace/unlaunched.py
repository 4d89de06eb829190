"""Places GPU work that has no launch record.

Of the driver's launches Kineto records only cuLaunchKernel and cuLaunchKernelEx. Graphs, cooperative kernels, copies
and memsets that go straight to the driver leave work alone. Ids rise with each API call, so the recorded calls with the
next lower and the next higher id tell when that work was launched.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from kbench.trace.events import Event, Trace, is_copy, is_launch, is_sync


class Placement(NamedTuple):
    work: Event
    range_numbers: list[int]  # those that may have launched it
    is_certain: bool  # there is one, and the work was not launched outside it


def place_unlaunched(
    trace: Trace, ranges: Sequence[Event], number_of: Callable[[Event], int | None]
) -> Iterator[Placement]:
    """`ranges` are in order of start. `number_of` gives the place among them of the one that holds an API call."""
    launched = {api_call.correlation for api_call in trace.api_calls}
    unlaunched = [e for e in trace.device_work if e.correlation not in launched and isinstance(e.correlation, int)]
    if not unlaunched:
        return
    # Queries between the ranges, such as a watchdog thread's, would hide the syncs round a call.
    landmarks = [
        api_call
        for api_call in trace.api_calls
        if isinstance(api_call.correlation, int)
        and (is_sync(api_call) or is_launch(api_call) or is_copy(api_call) or number_of(api_call) is not None)
    ]
    landmarks.sort(key=attrgetter("correlation"))
    latest_ends_ns = list(itertools.accumulate((event.end_ns for event in ranges), max))
    for work in unlaunched:
        place = bisect_left(landmarks, work.correlation, key=attrgetter("correlation"))
        if place == 0:  # launched before recording began
            continue
        before, after = landmarks[place - 1], landmarks[place] if place < len(landmarks) else None
        first = bisect_left(latest_ends_ns, before.start_ns)
        end = bisect_right(ranges, after.start_ns, key=attrgetter("start_ns")) if after else len(ranges)
        numbers = [number for number in range(first, end) if before.start_ns <= ranges[number].end_ns]
        if len(numbers) > 1 and is_sync(before) and (ended := number_of(before)) is not None:
            # The sync left the GPU idle, so work launched in the rest of its range would have begun in it.
            numbers = [number for number in numbers if number != ended or work.start_ns <= ranges[number].end_ns]
        if numbers:
            is_enclosed = after is not None and all(
                is_sync(side) or number_of(side) == numbers[0] for side in (before, after)
            )
            yield Placement(work, numbers, is_certain=len(numbers) == 1 and is_enclosed)
