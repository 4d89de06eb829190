"""The samples of one case, as they come in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kbench.results.result import Kernel
from kbench.results.statistics import clearly_above, median, median_interval_pct
from kbench.timing.calibration import most_event_cost_ns
from kbench.trace.attribute import Call
from kbench.trace.summarise import kernel_totals

PRECISION_PCT = 1.0
_ABOVE_WALL_MARGIN = 0.03


@dataclass
class Tally:
    wall_us: list[float] = field(default_factory=list)
    kernel_us: list[float] = field(default_factory=list)
    raw_us: list[float] = field(default_factory=list)
    sum_us: list[float] = field(default_factory=list)
    span_us: list[float] = field(default_factory=list)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    calls_without_work: int = 0
    event_costs_ns: list[float] = field(default_factory=list)

    def add_calls(self, raw_calls: Sequence[Call], event_cost_ns: float | None) -> None:
        calls = raw_calls
        if event_cost_ns is not None:
            same_turn_wall_us = self.wall_us[len(self.kernel_us) :]
            event_cost_ns = min(event_cost_ns, most_event_cost_ns(same_turn_wall_us, raw_calls))
            calls = [call.less_recording_cost(event_cost_ns) for call in raw_calls]
            self.event_costs_ns.append(event_cost_ns)
        self.raw_us += [call.busy_ns / 1e3 for call in raw_calls]
        self.kernel_us += [call.busy_ns / 1e3 for call in calls]
        self.sum_us += [call.sum_ns / 1e3 for call in calls]
        self.span_us += [call.span_ns / 1e3 for call in calls]
        self.calls_without_work += sum(not call.work for call in calls)
        for kernel in kernel_totals(event for call in calls for event in call.work):
            total = self.kernels.setdefault(kernel.name, Kernel(kernel.name, 0, 0.0))
            total.count += kernel.count
            total.total_us = round(total.total_us + kernel.total_us, 3)

    @property
    def has_kernel_time(self) -> bool:
        return bool(self.kernel_us) and not self.calls_without_work and median(self.kernel_us) > 0

    @property
    def kernel_exceeds_wall(self) -> bool:
        return self.has_kernel_time and clearly_above(self.kernel_us, self.wall_us, _ABOVE_WALL_MARGIN)

    @property
    def headline_us(self) -> list[float]:
        return self.kernel_us if self.has_kernel_time else self.wall_us

    def is_precise(self) -> bool:
        interval_pct = median_interval_pct(self.headline_us)
        return interval_pct is not None and interval_pct <= PRECISION_PCT
