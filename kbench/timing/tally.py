"""The samples of one case, as they come in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbench.results.result import Kernel
from kbench.results.statistics import clearly_above, median, median_interval_pct
from kbench.timing.calibration import most_event_cost_ns
from kbench.trace.attribute import Call

PRECISION_PCT = 1.0
_ABOVE_WALL_MARGIN = 0.03


@dataclass
class Tally:
    wall_us: list[float] = field(default_factory=list)
    kernel_us: list[float] = field(default_factory=list)
    raw_us: list[float] = field(default_factory=list)
    sum_us: list[float] = field(default_factory=list)
    span_us: list[float] = field(default_factory=list)
    # For each sequence of kernel names that a call ran: each kernel's total time, and the number of such calls.
    durations_ns: dict[tuple[str, ...], list[int]] = field(default_factory=dict)
    sequence_counts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    has_hidden_kernels: bool = False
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
        for call in calls:
            work = call.in_launch_order()
            names = tuple([event.name for event in work])
            totals_ns = self.durations_ns.get(names) or [0] * len(work)
            self.durations_ns[names] = [ns + e.end_ns - e.start_ns for ns, e in zip(totals_ns, work, strict=True)]
            self.sequence_counts[names] += 1

    @property
    def kernels(self) -> list[Kernel]:
        """A row a name, the longest first."""
        counts, totals_ns = Counter[str](), Counter[str]()
        for names, durations_ns in self.durations_ns.items():
            calls = self.sequence_counts[names]
            for name, duration_ns in zip(names, durations_ns, strict=True):
                counts[name] += calls
                totals_ns[name] += duration_ns
        return [Kernel(name, counts[name], total_ns / 1e3) for name, total_ns in totals_ns.most_common()]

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
