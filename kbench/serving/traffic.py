"""Sends requests into a pipeline, in a closed loop or by a schedule, and times them."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from kbench.models.model import Inputs
from kbench.serving.pipeline import Pipeline, PipelineJob
from kbench.serving.timings import Timings, with_queue

# A sleep overshoots by about this much. Spinning instead would hold the GIL, which the workers need.
_OVERSLEEP_NS = 200_000


class Traffic:
    """One run. It keeps the times of every request, and the outputs of only one."""

    def __init__(self, pipeline: Pipeline, pool: Sequence[Inputs]) -> None:
        self.timings = Timings()
        self.send_lags_ms: list[float] = []
        self.first_inputs_outputs: Any = None  # the latest outputs for pool[0]
        self._pipeline, self._pool = pipeline, pool
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._error: Exception | None = None
        self._sent = self._total = 0
        self._refills_until_ns: float | None = None

    def closed_loop(self, concurrency: int, count: int, duration_ms: float = math.inf) -> "Traffic":
        """Each response sends the next request, until `count` are sent or the time is up."""
        self._total = count
        self._refills_until_ns = time.perf_counter_ns() + duration_ms * 1e6
        for _ in range(min(concurrency, count)):
            with self._lock:
                if self._sent < self._total:
                    self._send(time.perf_counter_ns())
        return self._wait()

    def scheduled(self, due_times_s: Iterable[float], count: int) -> "Traffic":
        """A late request's latency runs from when it was due, so a late sender hides nothing."""
        self._total = count
        start_ns = time.perf_counter_ns()
        for due_s in itertools.islice(due_times_s, count):
            due_ns = start_ns + round(due_s * 1e9)
            wait_s = (due_ns - _OVERSLEEP_NS - time.perf_counter_ns()) / 1e9
            if self._ended.wait(min(wait_s, threading.TIMEOUT_MAX)) if wait_s > 0 else self._ended.is_set():
                break
            now_ns = time.perf_counter_ns()
            self.send_lags_ms.append(max(0, now_ns - due_ns) / 1e6)
            self._send(min(due_ns, now_ns))
        return self._wait()

    def _send(self, sent_ns: int) -> None:
        place = self._sent % len(self._pool)
        self._sent += 1
        self._pipeline.submit(PipelineJob(self._pool[place], functools.partial(self._receive, place), sent_ns))

    def _receive(self, place: int, job: PipelineJob) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            if job.error:
                self._error = job.error
                self._ended.set()
                return
            self.timings.add(job.sent_ns, job.done_ns, with_queue(job.latency_ms, job.stages_ms))
            if place == 0:
                self.first_inputs_outputs = job.value
            if self._sent < self._total and self._refills_until_ns is not None:
                if job.done_ns < self._refills_until_ns:
                    self._send(time.perf_counter_ns())
                else:
                    self._total = self._sent
            if self.timings.requests == self._total:
                self._ended.set()

    def _wait(self) -> "Traffic":
        self._ended.wait()
        if self._error:
            raise self._error
        return self
