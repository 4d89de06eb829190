"""Which kernels appeared, went or changed between two results."""

from collections.abc import Sequence
from dataclasses import dataclass

from kbench.results.kernel_names import short_kernel_name
from kbench.results.result import Result
from kbench.tables import table
from kbench.units import significant, time_text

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
                time_divisor = len(results) * sum(k.total_us for k in result.kernels) / kernel_times_us[side] or 1
            for kernel in result.kernels:
                launches, times_us = totals.setdefault(kernel.name, [[0, 0], [0, 0]])
                launches[side] += kernel.count / divisor
                times_us[side] += kernel.total_us / time_divisor
    changes = [KernelChange(name, (n[0], n[1]), (us[0], us[1])) for name, (n, us) in totals.items()]
    return sorted((c for c in changes if _differ(*c.launches) or _differ(*c.time_us)), key=lambda c: -abs(c.effect_us))


def changes_table(changes: Sequence[KernelChange], markdown: bool = False) -> str:
    rows = [
        {
            "kernel": short_kernel_name(change.name),
            "change": change.kind,
            "effect": signed_time_text(change.effect_us),
            "before": time_text(change.time_us[0]) if change.launches[0] else "",
            "after": time_text(change.time_us[1]) if change.launches[1] else "",
            "launches": " to ".join(dict.fromkeys(map(_count_text, change.launches))),
        }
        for change in changes
    ]
    return table(rows, markdown, text_columns=["change"])


def signed_time_text(time_us: float) -> str:
    return ("+" if time_us > 0 else "") + time_text(time_us)


def _count_text(count: float) -> str:
    return f"{count:,.0f}" if abs(count - round(count)) < 1e-6 else significant(count)


def _differ(before: float, after: float) -> bool:
    return abs(after - before) > _SAME_WITHIN * before
