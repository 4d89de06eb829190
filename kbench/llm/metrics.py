"""From a run's exchanges to its figures. docs/llm.md gives each formula."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kbench.llm.exchange import Exchange
from kbench.llm.lag import LoopWatch
from kbench.llm.percentiles import percentile_metrics
from kbench.results.statistics import quantile

Metrics = dict[str, int | float]

MAX_GAP_SAMPLES = 10_001
_MIN_WATCHED_S = 0.25


class Window(NamedTuple):
    """The stretch of time over which rates are taken."""

    start_s: float
    end_s: float

    def share_of(self, reply: Exchange) -> float:
        """The share of a reply's chunks that were produced inside the window."""
        return (_chunks_by(self.end_s, reply) - _chunks_by(self.start_s, reply)) / len(reply.chunk_times_s)


def _chunks_by(time_s: float, reply: Exchange) -> float:
    """How many chunks had been produced by `time_s`, with a fraction for the one under way.

    Whole chunks would bias the rate when streams run in step, since all would have one just inside the window's edge.
    """
    times_s = reply.chunk_times_s
    arrived = bisect_right(times_s, time_s)
    # Before its first chunk, a paced request may only have been queueing, so it gets no fraction.
    if arrived == len(times_s) or (arrived == 0 and reply.paced):
        return arrived
    previous_s = times_s[arrived - 1] if arrived else reply.due_s
    return arrived + max(0.0, time_s - previous_s) / (times_s[arrived] - previous_s)


def window_of(exchanges: Sequence[Exchange], duration_s: float | None) -> Window | None:
    """`duration_s` is given if it ended the run. The window stops short of any request that was abandoned."""
    measured = [exchange for exchange in exchanges if exchange.measured]
    if not measured:
        return None
    start_s = measured[0].due_s
    end_s = start_s + duration_s if duration_s else max(exchange.ended_s or start_s for exchange in measured)
    end_s = min([end_s, *(exchange.due_s for exchange in exchanges if exchange.ended_s is None)])
    return Window(start_s, end_s) if end_s > start_s else None


def time_samples(replies: Sequence[Exchange]) -> dict[str, list[float]]:
    def each(name: str) -> list[float]:
        return [round(value, 4) for reply in replies if (value := getattr(reply, name)) is not None]

    samples = {
        "ttft_ms": each("ttft_ms"),
        "first_answer_ms": each("first_answer_ms") if any(reply.reasoned for reply in replies) else [],
        "tpot_ms": each("tpot_ms"),
        "chunk_gap_ms": thinned([gaps_ms(reply) for reply in replies]),
        "latency_ms": each("latency_ms"),
        "send_delay_ms": each("send_delay_ms"),
    }
    return {name: values for name, values in samples.items() if values}


def gaps_ms(reply: Exchange) -> np.ndarray:
    return 1e3 * np.diff(np.frombuffer(reply.chunk_times_s))


def thinned(gaps_of_replies_ms: Sequence[np.ndarray]) -> list[float]:
    """A long run has millions of gaps between chunks, so it keeps evenly spaced quantiles of them."""
    all_ms = np.concatenate([np.empty(0), *gaps_of_replies_ms])
    if len(all_ms) > MAX_GAP_SAMPLES:
        all_ms.sort()
        all_ms = np.interp(np.linspace(0, len(all_ms) - 1, MAX_GAP_SAMPLES), np.arange(len(all_ms)), all_ms)
    return all_ms.round(4).tolist()


def request_time_metrics(samples: Mapping[str, Sequence[float]]) -> Metrics:
    metrics: Metrics = {}
    for name, values in samples.items():
        metrics |= percentile_metrics(name.removesuffix("_ms"), values)
    return metrics


def rate_metrics(exchanges: Sequence[Exchange], window: Window, targets_ms: Mapping[str, float]) -> Metrics:
    """Warmup requests count too, for the part of them that arrived in the window. Failed requests never do."""
    shares = [(reply, share) for reply in exchanges if reply.ok and (share := window.share_of(reply))]
    if not shares:
        return {}
    duration_s = window.end_s - window.start_s
    metrics: Metrics = {}
    if all(reply.output_tokens is not None for reply, _ in shares):
        tokens = sum((reply.output_tokens or 0) * share for reply, share in shares)
        metrics["output_tokens_per_s"] = tokens / duration_s
    metrics["requests_per_s"] = sum(share for _, share in shares) / duration_s
    if targets_ms and all(_can_be_judged(reply, targets_ms) for reply, _ in shares):
        metrics["goodput_per_s"] = sum(share for reply, share in shares if _is_good(reply, targets_ms)) / duration_s
        ended = [exchange for exchange in exchanges if exchange.measured and exchange.ended_s is not None]
        metrics["good_pct"] = 100 * sum(_is_good(exchange, targets_ms) for exchange in ended) / len(ended)
    return {**metrics, "duration_ms": 1e3 * duration_s}


def _can_be_judged(reply: Exchange, targets_ms: Mapping[str, float]) -> bool:
    if "ttft_ms" in targets_ms and reply.ttft_ms is None:
        return False
    return "tpot_ms" not in targets_ms or (reply.streamed and reply.output_tokens is not None)


def _is_good(exchange: Exchange, targets_ms: Mapping[str, float]) -> bool:
    """A reply of one token has no time per token, and so cannot miss that target."""
    return exchange.ok and all((getattr(exchange, name) or 0) <= limit_ms for name, limit_ms in targets_ms.items())


def request_counts(exchanges: Sequence[Exchange]) -> Metrics:
    causes = Counter(exchange.failure.cause for exchange in exchanges if exchange.failure)
    metrics: Metrics = {"requests_ok": sum(exchange.ok for exchange in exchanges), "requests_failed": causes.total()}
    metrics |= {f"requests_failed_{cause}": count for cause, count in causes.most_common()}
    if abandoned := sum(exchange.ended_s is None for exchange in exchanges):
        metrics["requests_abandoned"] = abandoned
    return metrics


def token_counts(replies: Sequence[Exchange]) -> Metrics:
    metrics: Metrics = {}
    for name in ("output_tokens", "input_tokens"):
        counts = [getattr(reply, name) for reply in replies]
        if counts and None not in counts:
            metrics[name] = sum(counts)
    # Some servers leave the count out where it is zero.
    if "input_tokens" in metrics and any(reply.cached_tokens is not None for reply in replies):
        metrics["cached_input_pct"] = 100 * sum(reply.cached_tokens or 0 for reply in replies) / metrics["input_tokens"]
    return metrics


def client_metrics(watch: LoopWatch) -> Metrics:
    metrics: Metrics = {"loop_lag_p99_ms": quantile(watch.lags_ms, 0.99)} if watch.lags_ms else {}
    if watch.watched_s >= _MIN_WATCHED_S:
        metrics["client_cpu_pct"] = 100 * watch.busy_s / watch.watched_s
    return metrics
