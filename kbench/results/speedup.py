"""How well the ratio of two rows' times is known."""

import math

from kbench.results.metrics import interval_name
from kbench.results.result import Result


def speedup_interval_pct(own: Result, baseline: Result, metric: str) -> float | None:
    """The two rows' errors in `metric` are taken as independent. None unless there are two rows, each with one."""
    name = interval_name(metric)
    if own is baseline or name not in own.metrics or name not in baseline.metrics:
        return None
    return math.hypot(own.metrics[name], baseline.metrics[name])
