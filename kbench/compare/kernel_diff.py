"""Which kernels appeared, went or changed between two results."""

from collections.abc import Sequence
from dataclasses import dataclass

from kbench.results.result import Result

_SAME_WITHIN = 0.01


@dataclass(frozen=True)
class KernelChange:
    """Launches and time, for one call if both sides know their calls, and otherwise in all."""

    name: str
    launches: tuple[float, float]
    time_us: tuple[float, float]

    @property
    def effect_us(self) -> float:
        return self.time_us[1] - self.time_us[0]

    @property
    def kind(self) -> str:
        return "appeared" if not self.launches[0] else "went" if not self.launches[1] else "changed"


def is_per_call(*sides: Sequence[Result]) -> bool:
    return all(result.metrics.get("calls") for side in sides for result in side)


def kernel_changes(
    base: Sequence[Result], new: Sequence[Result], kernel_times_us: tuple[float, float] | None = None
) -> list[KernelChange]:
    """The largest effect first. Each side is one or more runs of a case, which are averaged.

    With `kernel_times_us`, each side's kernels share that time, so that they add up to a verdict's figures.
    """
    per_call = is_per_call(base, new)
    totals: dict[str, list[list[float]]] = {}
    for side, results in enumerate((base, new)):
        for result in results:
            divisor = len(results) * (result.metrics["calls"] if per_call else 1)
            time_divisor = divisor
            if kernel_times_us:
                total_us = sum(kernel.total_us for kernel in result.kernels)
                time_divisor = len(results) * total_us / kernel_times_us[side] or 1
            for kernel in result.kernels:
                launches, times_us = totals.setdefault(kernel.name, [[0, 0], [0, 0]])
                launches[side] += kernel.count / divisor
                times_us[side] += kernel.total_us / time_divisor
    changes = [
        KernelChange(name, (launches[0], launches[1]), (times_us[0], times_us[1]))
        for name, (launches, times_us) in totals.items()
        if _differ(*launches) or _differ(*times_us)
    ]
    return sorted(changes, key=lambda change: -abs(change.effect_us))


def _differ(before: float, after: float) -> bool:
    return abs(after - before) > _SAME_WITHIN * before
