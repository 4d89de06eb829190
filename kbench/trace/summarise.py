"""Totals over the events of a trace."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from kbench.results.result import Kernel
from kbench.trace.attribute import span_ns, union_ns
from kbench.trace.events import KERNEL, MEMCPY, MEMSET, OPERATOR, Event, Trace

_STEP_PREFIX = "ProfilerStep#"
_COMMUNICATION = re.compile(r"[nr]ccl\w*Kernel|msccl|cross_device_reduce|^c10d::")


@dataclass(frozen=True)
class DeviceUse:
    label: str
    name: str
    busy_us: float  # in which some chosen work ran
    idle_us: float  # between its first and last work, in which none ran
    copy_us: float
    communication_us: float


def profiler_steps(trace: Trace) -> list[Event]:
    return [event for event in trace.host_ranges if event.name.startswith(_STEP_PREFIX)]


def device_totals(trace: Trace, work: Sequence[Event] | None = None, on_gpu: bool = True) -> dict[str, float]:
    """Counts and times of `work`; by default, of all GPU work."""
    work = trace.device_work if work is None else work
    by_kind = _grouped(work, attrgetter("cat"))
    kernels = by_kind[KERNEL] + by_kind[OPERATOR]
    launched = {api_call.correlation for api_call in trace.api_calls}
    launched.discard(None)
    return {
        "kernel_count": len(kernels),
        "kernel_total_us": total_us(kernels),
        "kernel_busy_us": union_ns(kernels) / 1e3,
        "memcpy_total_us": total_us(by_kind[MEMCPY]),
        "memset_total_us": total_us(by_kind[MEMSET]),
        "kernels_without_launch": sum(event.correlation not in launched for event in kernels) if on_gpu else 0,
    }


def device_uses(
    chosen: Sequence[Event], all_work: Sequence[Event], gpu_names: Mapping[int, str] | None
) -> list[DeviceUse]:
    """With no `gpu_names`, the work is the CPU's."""
    by_device = functools.partial(_grouped, key=attrgetter("cat" if gpu_names is None else "args.device"))
    everything = by_device(all_work)
    # The id of the device that ran need not be among those listed.
    only_name = next(iter(names)) if len(names := set((gpu_names or {}).values())) == 1 else ""
    uses = []
    for device, work in (everything if chosen is all_work else by_device(chosen)).items():
        busy_ns = union_ns(work)
        communicating = {name for name in {event.name for event in work} if _COMMUNICATION.search(name)}
        uses.append(
            DeviceUse(
                label="CPU" if gpu_names is None else f"GPU {device}",
                name=(gpu_names or {}).get(device, only_name),
                busy_us=busy_ns / 1e3,
                idle_us=(
                    span_ns(everything[device]) - (busy_ns if chosen is all_work else union_ns(everything[device]))
                )
                / 1e3,
                copy_us=union_ns(event for event in work if event.cat == MEMCPY) / 1e3,
                communication_us=union_ns(event for event in work if event.name in communicating) / 1e3,
            )
        )
    return sorted(uses, key=lambda use: (len(use.label), use.label))


def _grouped(events: Iterable[Event], key: Callable[[Event], Any]) -> defaultdict[Any, list[Event]]:
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return groups


def total_us(events: Iterable[Event]) -> float:
    return sum(event.end_ns - event.start_ns for event in events) / 1e3


def kernel_totals(work: Iterable[Event], operator_of: Mapping[int, Event]) -> list[Kernel]:
    """A row for each kernel and launching operator, the longest first. `operator_of` goes by event position."""
    durations_ns: dict[tuple[str, str | None], list[int]] = {}
    for event in work:
        operator = operator_of.get(event.position)
        durations_ns.setdefault((event.name, operator.name if operator else None), []).append(
            event.end_ns - event.start_ns
        )
    kernels = [Kernel(name, len(own), sum(own) / 1e3, operator) for (name, operator), own in durations_ns.items()]
    return sorted(kernels, key=lambda kernel: -kernel.total_us)
