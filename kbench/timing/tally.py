"""The samples of one case, as they come in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kbench.timing.calibration import CallCost
from kbench.timing.yardsticks import Yardsticks
from kbench.trace.attribute import Call, launch_order


class ProfiledCall(NamedTuple):
    duration_ns: int
    busy_ns: int  # in which at least one kernel ran
    sum_ns: int
    span_ns: int
    cost_in_kernels_ns: float  # what recording is expected to have added to `busy_ns`
    cost_ns: float  # and to `duration_ns`

    @property
    def cost_in_span_ns(self) -> float:
        """The cost outside kernels is spread evenly over the time outside them."""
        share_between_kernels = (self.span_ns - self.busy_ns) / max(1, self.duration_ns - self.busy_ns)
        return self.cost_in_kernels_ns + share_between_kernels * (self.cost_ns - self.cost_in_kernels_ns)


@dataclass
class KernelSequence:
    """The calls that ran one sequence of kernels, with totals for each kernel in it."""

    calls: int
    durations_ns: list[int]
    costs_ns: list[float]


@dataclass
class Tally:
    wall_us: list[float] = field(default_factory=list)
    profiled: list[ProfiledCall] = field(default_factory=list)
    sequences: dict[tuple[str, ...], KernelSequence] = field(default_factory=dict)  # by their kernels' names
    event_cost_ns: float | None = None
    events_per_call: float = 0
    yardsticks: Yardsticks = field(default_factory=Yardsticks)
    short_blocks: int = 0  # under `kbench ab`: the calls of one such block all meet the same load

    def add_calls(self, calls: Sequence[Call], costs: Sequence[CallCost] | None = None) -> None:
        """With no `costs`, recording did not slow the kernels."""
        for call, cost in zip(calls, costs or [CallCost([0.0] * len(c.work), 0.0) for c in calls], strict=True):
            busy_ns, sum_ns = call.busy_ns, call.sum_ns
            # Where kernels on several threads overlap, so do their costs.
            in_kernels_ns = sum(cost.in_kernels_ns) * busy_ns / max(1, sum_ns)
            cost_ns = cost.total_ns - sum(cost.in_kernels_ns) + in_kernels_ns
            self.profiled.append(
                ProfiledCall(call.range.duration_ns, busy_ns, sum_ns, call.span_ns, in_kernels_ns, cost_ns)
            )
            self._add_kernels(call, cost)

    def _add_kernels(self, call: Call, cost: CallCost) -> None:
        places = sorted(range(len(call.work)), key=lambda place: launch_order(call.work[place]))
        names = tuple([call.work[place].name for place in places])
        sequence = self.sequences.get(names) or KernelSequence(0, [0] * len(names), [0.0] * len(names))
        self.sequences[names] = sequence
        sequence.calls += 1
        for number, place in enumerate(places):
            sequence.durations_ns[number] += call.work[place].duration_ns
            sequence.costs_ns[number] += cost.in_kernels_ns[place]
