"""Where each device's time went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbench.results.diagnosis import IDLE_CAUSES, Gap
from kbench.trace import idle
from kbench.trace.columns import Integers, Mask
from kbench.trace.communication import backend_ranges
from kbench.trace.events import MEMCPY, MEMSET, Label
from kbench.trace.host_time import host_times_ns
from kbench.trace.intervals import Cover, covered_ns
from kbench.trace.process import Process
from kbench.trace.schema import Gpu

_GAPS_KEPT = 10


@dataclass(frozen=True)
class DeviceUse:
    label: str
    gpu: Gpu | None
    busy_us: float  # in which some chosen work ran
    copy_us: float  # in which a chosen copy ran
    times_ns: dict[str, int]  # of all its work, by the name of the metric that adds up the devices
    longest_gaps: list[Gap]
    host_ns: Counter[str]  # what the host was in while the device waited for it

    @property
    def name(self) -> str:
        return self.gpu.name if self.gpu else ""

    def time_us(self, metric: str) -> float:
        return self.times_ns[metric] / 1e3


def device_uses(process: Process, is_chosen: Mask, communicates: Mask) -> list[DeviceUse]:
    numbers, devices = process.work.numbered(_device_of if process.on_gpu else lambda _: None)
    uses = [
        _use_of(process, device, np.flatnonzero(numbers == number), is_chosen, communicates)
        for number, device in enumerate(devices)
        if is_chosen[numbers == number].any()
    ]
    return sorted(uses, key=lambda use: (len(use.label), use.label))


def device_names(process: Process) -> list[str]:
    """One for each device that worked. Kineto never names the CPU, and did not name GPUs at first."""
    if not process.on_gpu:
        return ["an unnamed CPU"]
    gpus = [_gpu_of(device, process.work.columns.gpus) for device in process.work.numbered(_device_of)[1]]
    return [(gpu and gpu.name) or "an unnamed GPU" for gpu in gpus]


def _device_of(label: Label) -> object:
    return label.pid if label.device is None else label.device


def _use_of(process: Process, device: object, places: Integers, is_chosen: Mask, communicates: Mask) -> DeviceUse:
    work, backend = process.work[places], backend_ranges(process)
    gaps = idle.Gaps.among(process.work, places)
    is_kernel = work.mask(lambda label: label.cat not in (MEMCPY, MEMSET))
    communication = Cover.of(work[communicates[places]] + backend)
    computation_ns, busy_ns = covered_ns(work[is_kernel & ~communicates[places]]), covered_ns(work)
    kernels_ns = covered_ns(work[is_kernel])
    if process.on_gpu:
        causes_ns = idle.gpu_causes_ns(gaps, process, communicates)
    else:
        causes_ns = idle.cpu_causes_ns(gaps, communication)
    times_ns = {
        "idle_us": int(gaps.duration_ns.sum()),
        **dict(zip(IDLE_CAUSES, causes_ns.sum(axis=1).tolist(), strict=True)),
        "computation_us": computation_ns,
        "communication_us": communication.total_ns,
        "exposed_communication_us": (covered_ns(work[is_kernel] + backend) if len(backend) else kernels_ns)
        - computation_ns,
        "exposed_copy_us": busy_ns - kernels_ns,
        "span_us": busy_ns + int(gaps.duration_ns.sum()),
    }
    label = f"GPU {device}" if process.on_gpu else "CPU"
    chosen = work[is_chosen[places]]
    return DeviceUse(
        label,
        _gpu_of(device, work.columns.gpus) if process.on_gpu else None,
        (busy_ns if len(chosen) == len(work) else covered_ns(chosen)) / 1e3,
        covered_ns(chosen.of_kind(MEMCPY)) / 1e3,
        times_ns,
        _longest_gaps(process, label, gaps, causes_ns, int(work.start_ns.min())),
        host_times_ns(
            process, gaps, causes_ns[idle.HOST] + causes_ns[idle.SYNC] if process.on_gpu else gaps.duration_ns
        ),
    )


def _gpu_of(device: object, gpus: Sequence[Gpu]) -> Gpu | None:
    """The id of the device that ran need not be among those listed."""
    only_kind = gpus[0] if len({gpu.name for gpu in gpus}) == 1 else None
    return next((gpu for gpu in gpus if gpu.id == device), only_kind)


def _longest_gaps(process: Process, device: str, gaps: idle.Gaps, causes_ns: Integers, first_ns: int) -> list[Gap]:
    count = min(_GAPS_KEPT, len(gaps.after))
    durations_ns = gaps.duration_ns
    longest = np.argpartition(-durations_ns, count - 1)[:count].tolist() if count else []
    longest.sort(key=lambda place: (-durations_ns[place], place))
    return [
        Gap(
            device,
            start_us=int(gaps.start_ns[place] - first_ns) / 1e3,
            duration_us=int(durations_ns[place]) / 1e3,
            cause=list(IDLE_CAUSES)[causes_ns[:, place].argmax()],
            host=activity,
            next_kernel=process.work.label_at(gaps.after[place]).name,
        )
        for place, activity in zip(longest, idle.host_activities(process, gaps, longest), strict=True)
    ]
