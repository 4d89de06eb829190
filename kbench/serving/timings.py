"""The times of many requests, by stage, and the metrics that come of them."""

import math
from collections.abc import Mapping
from statistics import fmean

from kbench.llm.percentiles import percentile_metrics

LATENCY, QUEUE = "latency", "queue"


def with_queue(latency_ms: float, stages_ms: Mapping[str, float]) -> dict[str, float]:
    """A request's times, with `queue` added: the part of its latency that no stage accounts for."""
    return {LATENCY: latency_ms, QUEUE: max(0.0, latency_ms - sum(stages_ms.values())), **stages_ms}


class Timings:
    """The times of a run's requests. It is not thread-safe."""

    def __init__(self) -> None:
        self.samples_ms: dict[str, list[float]] = {}
        self._first_sent_ns, self._last_done_ns = math.inf, -math.inf

    def add(self, sent_ns: int, done_ns: int, times_ms: Mapping[str, float]) -> None:
        self._first_sent_ns = min(self._first_sent_ns, sent_ns)
        self._last_done_ns = max(self._last_done_ns, done_ns)
        for stage, time_ms in times_ms.items():
            self.samples_ms.setdefault(stage, []).append(time_ms)

    def add_steps(self, steps_ms: Mapping[str, list[float]]) -> None:
        """Parts of a stage, of which a request may have several."""
        for step, times_ms in steps_ms.items():
            self.samples_ms.setdefault(step, []).extend(times_ms)

    @property
    def requests(self) -> int:
        return len(self.samples_ms.get(LATENCY, ()))

    @property
    def duration_s(self) -> float:
        """From the first request to the last response."""
        return (self._last_done_ns - self._first_sent_ns) / 1e9

    def samples(self) -> dict[str, list[float]]:
        return {f"{stage}_ms": times_ms for stage, times_ms in self.samples_ms.items()}

    def metrics(self, batch_size: int | None) -> dict[str, float]:
        metrics: dict[str, float] = {"requests": self.requests, "duration_ms": self.duration_s * 1e3}
        if batch_size:
            metrics["samples_per_s"] = self.requests * batch_size / self.duration_s
        metrics["requests_per_s"] = self.requests / self.duration_s
        for stage, times_ms in self.samples_ms.items():
            metrics |= percentile_metrics(stage, times_ms) | {f"{stage}_mean_ms": fmean(times_ms)}
            metrics |= {f"{stage}_min_ms": min(times_ms), f"{stage}_max_ms": max(times_ms)}
        return metrics
