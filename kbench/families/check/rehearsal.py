"""Brings the processor back to its steady state after new inputs have been drawn.

Drawing is slow scalar code, which leaves the vector units idle and the inputs far from the core. The candidate must not
see the new values before it is timed, so the reference runs on them in its place.
"""

import itertools
import time
from collections.abc import Sequence

from kbench.families.check.oracle import Oracle
from kbench.timing.case import Arguments

_MOST_CALLS = 64  # under the profiler, each adds events to read


class Rehearsal:
    def __init__(self, oracle: Oracle, duration_us: float) -> None:
        self._oracle = oracle
        self._duration_us = 0 if oracle.overwritten else duration_us
        self._quickest_call_us = 0.0

    def run(self, slots: Sequence[Arguments]) -> None:
        """`slots` must not hold the arguments of the call to be checked, whose answer would stay in freed memory."""
        if not slots or self._quickest_call_us >= self._duration_us:  # a long call hardly notices
            return
        start_ns = time.thread_time_ns()
        for calls, arguments in enumerate(itertools.islice(itertools.cycle(slots), _MOST_CALLS), start=1):
            self._oracle.call(arguments)
            spent_us = (time.thread_time_ns() - start_ns) / 1e3
            self._quickest_call_us = min(self._quickest_call_us or spent_us, spent_us / calls)
            if spent_us >= self._duration_us:
                return
