"""The log of new over base that one pair of processes shows."""

import math
from collections.abc import Sequence

from kbench.compare.change import KERNEL_TIME, WALL_TIME
from kbench.results.cases import environment_of
from kbench.results.result import Result
from kbench.results.statistics import median
from kbench.timing.turns import WALL_BLOCKS

_MOST_OVERHEAD_PCT = 50


def log_ratio_of_medians(base: Result, new: Result, metric: str) -> float:
    return math.log(new.metrics[metric] / base.metrics[metric])


def log_ratio_by_turns(base: Result, new: Result, metric: str) -> float:
    """Sides that took turns met the same load in the same turn, so their samples compare block by block."""
    if metric == KERNEL_TIME and _follows_wall_time(base) and _follows_wall_time(new):
        change_in_share = log_ratio_of_medians(base, new, KERNEL_TIME) - log_ratio_of_medians(base, new, WALL_TIME)
        return change_in_share + log_ratio_by_turns(base, new, WALL_TIME)
    samples = base.samples.get(metric, []), new.samples.get(metric, [])
    if min(map(len, samples)) >= WALL_BLOCKS:
        before, after = map(_block_medians, samples)
        if min(*before, *after) > 0:
            return median([math.log(second / first) for first, second in zip(before, after, strict=True)])
    return log_ratio_of_medians(base, new, metric)


def _follows_wall_time(run: Result) -> bool:
    """The CPU timer scales such a call's kernel samples to its wall time, so only their share of it is steady."""
    fills_the_call = run.metrics.get("overhead_pct", 100) < _MOST_OVERHEAD_PCT
    return environment_of(run).device_type == "cpu" and fills_the_call and run.metrics.get(WALL_TIME, 0) > 0


def _block_medians(samples: Sequence[float]) -> list[float]:
    """Where there were fewer blocks, these are parts of them, which have twins just as well."""
    size = len(samples) / WALL_BLOCKS
    return [median(samples[round(turn * size) : round((turn + 1) * size)]) for turn in range(WALL_BLOCKS)]
