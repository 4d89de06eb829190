"""Warms a device up by time."""

import math
import time
from dataclasses import dataclass, field

from kbench.results.statistics import clearly_above
from kbench.timing.runner import LONG_CALL_US, Runner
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

    def add(self, count: int, worked_us: float) -> None:
        self.calls += count
        self.worked_ms += worked_us / 1e3
        self.call_times_us.append(round(worked_us / count, 3))

    def has_settled(self) -> bool:
        """Whether the last quarter ran as fast as the quarter before it, as far as noise lets one tell."""
        size = len(self.call_times_us) // 4
        if size == 0:
            return False
        last, before = self.call_times_us[-size:], self.call_times_us[-2 * size : -size]
        return not (clearly_above(last, before, _SETTLED_WITHIN) or clearly_above(before, last, _SETTLED_WITHIN))


def warm_up(runner: Runner, settings: Settings, first_call_ms: float) -> WarmupLog:
    """Also has the runner find its native work, once lazy set-up is over."""
    log = WarmupLog(time.time_ns())
    needs_survey = settings.profile and runner.device.runs_kernels_on_host
    if needs_survey and first_call_ms * 1e3 >= LONG_CALL_US:
        # If the second call is long too, then the survey's one call serves as the first of the warmup.
        runner.call_us = runner.find_native_work()
        if runner.is_long:
            log.add(1, runner.call_us)
            needs_survey = False
    _work_as_asked(runner, log, settings)
    if not log.calls:
        runner.warm(0, 1)  # the blocks that follow are sized by the time of a call
    log.end_unix_ns = time.time_ns()
    if needs_survey:
        runner.find_native_work()
    return log


def _work_as_asked(runner: Runner, log: WarmupLog, settings: Settings) -> None:
    if settings.warmup_ms is not None:
        _run_for(runner, log, settings.warmup_ms - log.worked_ms)
    elif settings.warmup_runs is None:
        _run_for(runner, log, _LEAST_MS - log.worked_ms)
        while not log.has_settled() and log.worked_ms < _CAP_MS and not runner.is_long:
            if not _run_for(runner, log, _LEAST_MS / 4):
                break
    elif settings.warmup_runs > log.calls:
        _run_batch(runner, log, settings.warmup_runs - log.calls)


def _run_for(runner: Runner, log: WarmupLog, duration_ms: float) -> bool:
    """Returns whether the device got that much work."""
    goal_ms = log.worked_ms + duration_ms
    give_up_s = time.monotonic() + _SETUP_PATIENCE * duration_ms / 1e3 if runner.has_untimed_steps else math.inf
    batch_us = max(_BATCH_US, duration_ms * 1e3 / _MOST_BATCHES)
    while log.worked_ms < goal_ms and time.monotonic() < give_up_s:
        # At most doubling, in case the first calls were quicker than the rest.
        _run_batch(runner, log, min(math.ceil(batch_us / runner.call_us), log.calls + 1))
    return log.worked_ms >= goal_ms


def _run_batch(runner: Runner, log: WarmupLog, count: int) -> None:
    log.add(count, runner.warm(log.calls, count))
