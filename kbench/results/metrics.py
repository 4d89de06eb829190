"""What a metric's name says about it."""

import functools
import re
from collections.abc import Collection, Sequence

# What a case is judged by, unless the user names a metric.
_HEADLINES = (
    "kernel_time_us",
    "total_bandwidth_gb_s",
    "samples_per_s",
    "latency_ms",
    "ttft_ms",
    "tpot_ms",
    "output_tokens_per_s",
)
# Matched against a name's words, with a space on either side of each.
_HIGHER = re.compile(
    r" per (ns|us|ms|s|sec|second|min|minute) | (tok|toks|tokens|samples|it|req|[kmgt]b|[gt]?flop) (s|sec) "
    r"| ([tg]?flops|[gm]bps|bw|qps|fps|tps|ops|mfu) |throughput|goodput|speedup|bandwidth|accuracy|compression"
    r"|utili[sz]ation|peak share|roofline|requests ok| good "
)
_LOWER = re.compile(r" (ns|us|ms|seconds|mb|gb) |time|latency|duration|elapsed|mem|bytes|instruction|overhead|failed")


@functools.cache
def better_sign(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    name = f" {' '.join(re.findall('[a-z0-9]+', metric.lower().replace('/', ' per ')))} "
    return 1 if _HIGHER.search(name) else -1 if _LOWER.search(name) else 0


def headline_metrics(available: Collection[str]) -> list[str]:
    chosen = [name for name in _HEADLINES if name in available]
    if "wall_time_us" in available and "kernel_time_us" not in chosen:
        return ["wall_time_us", *(name for name in chosen if name != "samples_per_s")]
    return chosen or [name for name in available if not name.endswith("_interval_pct")]


def table_metrics(metrics_of_results: Sequence[Collection[str]]) -> list[str]:
    """The columns of a table over these results."""
    headlines = [name for available in metrics_of_results for name in headline_metrics(available)]
    others = [name for name in ("wall_time_us", "bandwidth_gb_s") if any(name in own for own in metrics_of_results)]
    return list(dict.fromkeys(headlines + others))


def interval_name(metric: str) -> str:
    """The metric that holds this one's interval within a run."""
    return f"{metric.removesuffix('_us').removesuffix('_ms')}_interval_pct"
