"""A right candidate's speedup, and whether its median stands for its calls."""

from kbench.families.check.audit import Audit
from kbench.results.metrics import interval_name
from kbench.results.result import Notice, Result
from kbench.results.speedup import speedup_interval_pct
from kbench.units import time_text

_MOST_LAUNCH_US = 200  # more than this outside kernels is no longer the cost of starting a few of them
_MOST_MEAN_OVER_MEDIAN = 2
_COLD_START_US = 30  # what a round's slower first call can add to the mean


def add_speedup(result: Result, reference: Result) -> None:
    """By kernel time, unless that leaves out the candidate's work."""
    if reference.error:
        return
    metric = "kernel_time_us" if result.kernel_time_us and reference.kernel_time_us else "wall_time_us"
    if metric == "kernel_time_us" and _works_outside_kernels(result, reference):
        metric = "wall_time_us"
        outside = time_text(result.metrics["overhead_us"])
        message = f"{outside} of each call is outside kernels, as Python or a wait, so its speedup is by wall time"
        result.warnings.append(Notice("speedup_by_wall_time", message))
    result.metrics["speedup"] = reference.metrics[metric] / result.metrics[metric]
    if (interval_pct := speedup_interval_pct(result, reference, metric)) is not None:
        result.metrics[interval_name("speedup")] = interval_pct


def add_both_passes(result: Result, forward_us: float, reference: Result | None) -> None:
    """A kernel may compute its gradients in the forward pass, where a backward row's own times miss them."""
    result.metrics["both_passes_us"] = time_us = forward_us + result.metrics["wall_time_us"]
    if reference and "both_passes_us" in reference.metrics:
        result.metrics["both_passes_speedup"] = reference.metrics["both_passes_us"] / time_us


def _works_outside_kernels(result: Result, reference: Result) -> bool:
    extra_us = result.metrics["overhead_us"] - reference.metrics["overhead_us"]
    return extra_us > max(_MOST_LAUNCH_US, result.metrics["kernel_time_us"])


def batching_objection(audit: Audit, baseline: Audit | None) -> str | None:
    """A candidate that does a whole round's work in one call would show the time of the others."""
    if audit.is_reference or not (times_us := audit.mean_and_median_us()):
        return None
    mean_us, median_us = times_us
    usual_mean_us, usual_median_us = (baseline and baseline.mean_and_median_us()) or (0.0, 0.0)
    allowed_us = _COLD_START_US + max(0.0, usual_mean_us - usual_median_us)
    if mean_us <= _MOST_MEAN_OVER_MEDIAN * median_us + allowed_us:
        return None
    return f"some calls do the work of others: the mean is {time_text(mean_us)}, the median {time_text(median_us)}"
