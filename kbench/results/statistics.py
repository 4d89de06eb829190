"""Statistics of the samples of one run."""

import math
from collections.abc import Sequence

_Z_95 = 1.96
MIN_SAMPLES_FOR_INTERVAL = 6  # with fewer, even the whole range holds the median under 95% of the time
MIN_SAMPLES_FOR_P99 = 100


def quantile(values: Sequence[float], share: float) -> float:
    """Interpolated between the nearest two values, as NumPy does."""
    ordered = sorted(values)
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def median(values: Sequence[float]) -> float:
    return quantile(values, 0.5)


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The median's 95% interval from order statistics, which assume no distribution."""
    ordered = sorted(values)
    rank = max(0, math.floor((len(ordered) - _Z_95 * math.sqrt(len(ordered)) - 1) / 2))
    return ordered[rank], ordered[-1 - rank]


def median_interval_pct(values: Sequence[float]) -> float | None:
    """How far the median's interval reaches on its longer side; None where the samples cannot tell."""
    if len(values) < MIN_SAMPLES_FOR_INTERVAL or (middle := median(values)) <= 0:
        return None
    low, high = median_interval(values)
    return 100 * max(middle - low, high - middle) / middle


def clearly_above(larger: Sequence[float], smaller: Sequence[float], margin: float) -> bool:
    """Whether the medians' intervals lie more than the share `margin` apart."""
    return median_interval(larger)[0] > median_interval(smaller)[1] * (1 + margin)


def time_metrics(stem: str, samples_us: Sequence[float]) -> dict[str, float]:
    """The median, its interval and p99 under `stem`, each only where there are samples enough."""
    metrics = {f"{stem}_us": median(samples_us)}
    if (interval_pct := median_interval_pct(samples_us)) is not None:
        metrics[f"{stem}_interval_pct"] = interval_pct
    if len(samples_us) >= MIN_SAMPLES_FOR_P99:
        metrics[f"{stem}_p99_us"] = quantile(samples_us, 0.99)
    return metrics
