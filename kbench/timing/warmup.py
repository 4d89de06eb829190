"""Warms a device up by time."""

import math
import time
from dataclasses import dataclass, field

from kbench.results.statistics import median
from kbench.timing.runner import Runner
from kbench.timing.settings import Settings

_LEAST_MS = 100
_CAP_MS = 1000
_SETTLED_WITHIN = 0.02
_BATCH_US = 1000  # of calls between syncs: long enough to keep a GPU busy, short enough to stop on time
_MOST_BATCHES = 500
_SETUP_PATIENCE = 10  # a slow setup stretches the warmup by this factor at most


@dataclass
class WarmupLog:
    start_unix_ns: int
    end_unix_ns: int = 0
    calls: int = 0
    worked_ms: float = 0.0
    call_times_us: list[float] = field(default_factory=list)  # the mean of each batch

    def has_settled(self) -> bool:
        """Whether the last quarter ran as fast as the quarter before it."""
        size = len(self.call_times_us) // 4
        if size == 0:
            return False
        last, before = median(self.call_times_us[-size:]), median(self.call_times_us[-2 * size : -size])
        return abs(last - before) <= _SETTLED_WITHIN * before


def warm_up(runner: Runner, settings: Settings) -> WarmupLog:
    log = WarmupLog(time.time_ns())
    if settings.warmup_ms is not None:
        _run_for(runner, log, settings.warmup_ms)
    elif settings.warmup_runs is None:
        _run_for(runner, log, _LEAST_MS)
        while not log.has_settled() and log.worked_ms < _CAP_MS:
            if not _run_for(runner, log, _LEAST_MS / 4):
                break
    elif settings.warmup_runs:
        _run_batch(runner, log, settings.warmup_runs)
    if not log.calls:
        runner.warm(0, 1)  # the blocks that follow are sized by the time of a call
    log.end_unix_ns = time.time_ns()
    return log


def _run_for(runner: Runner, log: WarmupLog, duration_ms: float) -> bool:
    """Returns whether the device got that much work."""
    goal_ms = log.worked_ms + duration_ms
    give_up_s = time.monotonic() + _SETUP_PATIENCE * duration_ms / 1e3 if runner.case.setup else math.inf
    batch_us = max(_BATCH_US, duration_ms * 1e3 / _MOST_BATCHES)
    while log.worked_ms < goal_ms and time.monotonic() < give_up_s:
        # At most doubling, in case the first calls were quicker than the rest.
        _run_batch(runner, log, min(math.ceil(batch_us / runner.call_us), log.calls + 1))
    return log.worked_ms >= goal_ms


def _run_batch(runner: Runner, log: WarmupLog, count: int) -> None:
    worked_us = runner.warm(log.calls, count)
    log.calls += count
    log.worked_ms += worked_us / 1e3
    log.call_times_us.append(round(worked_us / count, 3))
