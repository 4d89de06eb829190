"""The median and percentiles of request times, the same for the pipeline and for LLM servers."""

from collections.abc import Sequence

from kbench.results.statistics import MIN_SAMPLES_FOR_P99, median, quantile

_SAMPLES_NEEDED = {90: 10, 95: 20, 99: MIN_SAMPLES_FOR_P99}  # by percentile


def percentile_metrics(stem: str, times_ms: Sequence[float]) -> dict[str, float]:
    """The median, and each percentile for which there are enough samples."""
    ordered = sorted(times_ms)
    ranks = [rank for rank, needed in _SAMPLES_NEEDED.items() if len(ordered) >= needed]
    return {f"{stem}_ms": median(ordered)} | {f"{stem}_p{rank}_ms": quantile(ordered, rank / 100) for rank in ranks}
