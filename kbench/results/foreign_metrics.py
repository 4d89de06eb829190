"""Which way is better for a metric in another tool's file, as far as its name tells."""

import re

# Matched against a name's words, with a space on either side of each.
_HIGHER = re.compile(
    r" per (ns|us|ms|s|sec|second|min|minute|cycle|clock|watt|joule) "
    r"| (tok|toks|tokens|samples|it|req|[kmgt]b|[gt]?flop) (s|sec) "
    r"| ([tg]?flops|[gm]bps|bw|qps|fps|tps|ops|mfu|ipc) |throughput|goodput|speedup|bandwidth|accuracy|compression"
    r"|utili[sz]ation"
)
_LOWER = re.compile(r" (ns|us|ms|seconds|mb|gb) |time|latency|duration|elapsed|mem|bytes|instruction|overhead|failed")


def guess_better_sign(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    words = re.findall("[a-z0-9]+", metric.lower().replace("/", " per "))
    name = f" {' '.join(words)} "
    if _HIGHER.search(name):
        return 1
    return -1 if _LOWER.search(name) else 0
