"""Finds the figures that kbench's own delays may have moved, so that they can be left out."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from kbench.llm.exchange import Exchange
from kbench.llm.lag import LoopWatch
from kbench.llm.metrics import Metrics, gaps_ms, thinned
from kbench.llm.percentiles import percentile_metrics

BUSY_PCT = 85
HARMLESS_DELAY_MS = 10  # the operating system alone holds a process up for nearly this long
_HARMLESS_WHEN_BUSY_MS = 1  # the resolution of the loop's timers
_HARMLESS_SHARE, _HARMLESS_SHARE_OF_TAIL = 0.05, 0.1
_RATES = ("output_tokens_per_s", "requests_per_s")
_GOODPUT = ("goodput_per_s", "good_pct")


class _Delays:
    """How long a message may have lain unread, by the lag of the loop's ticks before and after it was read."""

    def __init__(self, watch: LoopWatch, harmless_ms: float) -> None:
        self._ticks_s = np.array(watch.ticks_s)
        lags_ms = np.array([0, *watch.tick_lags_ms, 0])
        lags_ms[lags_ms <= harmless_ms] = 0
        self._between_ticks_ms = np.maximum(lags_ms[:-1], lags_ms[1:])

    def __bool__(self) -> bool:
        return bool(self._between_ticks_ms.any())

    def at_ms(self, times_s: ArrayLike) -> np.ndarray:
        return self._between_ticks_ms[np.searchsorted(self._ticks_s, times_s)]


def distorted_metrics(
    replies: Sequence[Exchange], watch: LoopWatch, metrics: Metrics, targets_ms: Mapping[str, float]
) -> list[str]:
    """The names of those that would move too far if the delays were taken off."""
    is_busy = metrics.get("client_cpu_pct", 0) > BUSY_PCT
    delays = _Delays(watch, _HARMLESS_WHEN_BUSY_MS if is_busy else HARMLESS_DELAY_MS)
    if not delays:
        return []
    distorted = set()
    for stem, times_ms in _least_times_ms(replies, delays).items():
        for name, least_ms in percentile_metrics(stem, times_ms).items():
            share = _HARMLESS_SHARE if name == f"{stem}_ms" else _HARMLESS_SHARE_OF_TAIL
            if name in metrics and least_ms < (1 - share) * metrics[name]:
                distorted.add(name)
            if f"{stem}_ms" in distorted:  # a tail with no median would be read as the typical time
                distorted.add(name)
    if _has_lowered_the_load(replies, delays) or (
        "latency_ms" in distorted and _rates_follow_latency(replies, metrics)
    ):
        distorted |= {*_RATES, *_GOODPUT}
    if any(name in distorted or name.replace("_ms", "_p90_ms") in distorted for name in targets_ms):
        distorted |= set(_GOODPUT)
    return [name for name in metrics if name in distorted] + _lost_time_per_token(replies, metrics)


def _lost_time_per_token(replies: Sequence[Exchange], metrics: Metrics) -> list[str]:
    """A late loop may read each whole reply at once."""
    has_several_chunks = any(len(reply.chunk_times_s) > 1 and reply.later_tokens > 0 for reply in replies)
    return ["tpot_ms"] if has_several_chunks and "tpot_ms" not in metrics else []


def _least_times_ms(replies: Sequence[Exchange], delays: _Delays) -> dict[str, list[float]]:
    """Each kind of time, with what it may have been in each reply."""
    least_ms: dict[str, list[float]] = {}
    least_gaps_ms = []
    for reply in replies:
        at_chunks_ms = delays.at_ms(np.frombuffer(reply.chunk_times_s))
        least_gaps_ms.append(gaps_ms(reply) - at_chunks_ms[1:])
        at_start_ms = delays.at_ms(reply.due_s) if reply.paced else 0
        own_ms = {
            "ttft": at_start_ms + at_chunks_ms[0],
            "first_answer": at_start_ms + delays.at_ms(reply.first_answer_s or 0),
            "tpot": max(at_chunks_ms[0], at_chunks_ms[-1]) / max(1, reply.later_tokens),
            "latency": at_start_ms + delays.at_ms(reply.ended_s or 0),
        }
        for stem, delay_ms in own_ms.items():
            if (time_ms := getattr(reply, f"{stem}_ms")) is not None:
                least_ms.setdefault(stem, []).append(float(time_ms - delay_ms))
    if all_gaps_ms := thinned(least_gaps_ms):
        least_ms["chunk_gap"] = all_gaps_ms
    return least_ms


def _rates_follow_latency(replies: Sequence[Exchange], metrics: Metrics) -> bool:
    """Paced requests keep their rate, but late replies stretch a short window."""
    return not replies[0].paced or metrics["latency_ms"] > _HARMLESS_SHARE * metrics.get("duration_ms", 0)


def _has_lowered_the_load(replies: Sequence[Exchange], delays: _Delays) -> bool:
    """A stream sends nothing while its last reply lies unread, or while its next request waits for the loop."""
    if replies[0].paced:
        return False
    unread_ms = delays.at_ms([reply.ended_s or 0 for reply in replies])
    send_delays_ms = [reply.send_delay_ms or 0 for reply in replies]
    unsent_ms = np.minimum(delays.at_ms([reply.start_s for reply in replies]), send_delays_ms)
    return bool(unread_ms.sum() + unsent_ms.sum() > _HARMLESS_SHARE * sum(reply.latency_ms or 0 for reply in replies))
