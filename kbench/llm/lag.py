"""Watches kbench's own event loop. While it lags, replies wait unread, and the wait looks like the server's."""

import asyncio
import time
from array import array

from kbench.llm.exchange import now_s

_PERIOD_S = 0.01


class LoopWatch:
    def __init__(self) -> None:
        self.ticks_s, self.tick_lags_ms = array("d"), array("d")  # when each tick came, and how late
        self.restart()

    def restart(self) -> None:
        self.lags_ms = array("d")
        self.watched_s = self.busy_s = 0.0
        self._start_s, self._start_cpu_s = now_s(), time.thread_time()

    async def run(self) -> None:
        while True:
            due_s = now_s() + _PERIOD_S
            try:
                await asyncio.sleep(_PERIOD_S)
            finally:  # a stall may last until the run's end
                self._note(now_s() - max(due_s, self._start_s))

    def _note(self, lag_s: float) -> None:
        lag_s = max(0.0, lag_s)
        self.ticks_s.append(now_s())
        self.tick_lags_ms.append(1e3 * lag_s)
        # A long stall also stands for every tick that it swallowed; one sample would vanish in a percentile.
        self.lags_ms.extend(1e3 * (lag_s - tick * _PERIOD_S) for tick in range(int(lag_s / _PERIOD_S) + 1))
        self.watched_s, self.busy_s = now_s() - self._start_s, time.thread_time() - self._start_cpu_s
