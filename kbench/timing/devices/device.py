"""What a device can do, and what the timer asks of it."""

import contextlib
import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from kbench.results.environment import Environment, current_environment
from kbench.results.result import Notice
from kbench.trace.attribute import Call
from kbench.trace.events import Event, Trace

_TRIAL_S = 0.04
_LEAST_TRIALS = 4


class LostRecordsError(Exception):
    """A capture is not whole. Another one may be."""


class OtherClock(NamedTuple):
    """A way to time a kernel without Kineto."""

    name: str
    time_us: Callable[[Callable[[], object]], float]
    most_extra_us: float  # that it counts beside the kernel


class Device(ABC):
    profiler_activity: str | None  # what Kineto records beside the host, as the profiler's `use_device`
    memory_event_types: tuple[int, ...]  # the c10::DeviceType of its allocations in a trace
    # Its kernels are events on the host's threads. The profiler then slows them, and sees only those that it is shown.
    runs_kernels_on_host: bool
    profiler_slows_later_calls: bool  # so all wall times must be taken before the first capture
    has_streams: bool  # work is queued, so it needs a sync, and copies can overlap kernels
    has_graphs: bool
    pads_rows: bool  # embedding rows are padded, so that loads are aligned
    memory_line_bytes: int  # the least that it reads from memory at a time
    wake_up_us: float  # work needed after a pause to bring its clocks back up
    settling_us: float = 0  # of calls before a block of wall times, where other code has run since the last one
    peak_matrix_side: int  # of a product that reaches the peak
    test_spins_us: tuple[float, float]  # a short and a long kernel for `kbench doctor`
    dies_on_assertion = False  # after a kernel's assertion fails, the process cannot use it again
    recovers_from_throttling = False  # in a short pause, so that throttled samples are worth taking again

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @classmethod
    @abstractmethod
    def open(cls, index: int | None) -> "Device":
        """The device of this kind with that number, or the current one. Raises BadInputError if there is none."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def cache_bytes(self) -> int | None:
        """The size of the last cache before memory, if the system tells it."""

    @property
    @abstractmethod
    def flush_bytes(self) -> int:
        """Reading this much leaves nothing else in any cache."""

    @abstractmethod
    def free_memory_bytes(self) -> int: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def call_range(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """The profiler range to put round one call."""

    @abstractmethod
    def pad_capture(self, attempt: int) -> None:
        """Run disposable work at either end of a capture, where profilers lose records."""

    @abstractmethod
    def calls_in(self, trace: Trace, ranges: Sequence[Event], input_keys: Sequence[Hashable]) -> list[Call]:
        """The work of each range. Raises LostRecordsError if the capture is not whole.

        Calls with equal `input_keys` ran the same function on the same arguments.
        """

    @abstractmethod
    def why_records_get_lost(self, way_out: str) -> str:
        """The likely causes. `way_out` says how to do without the profiler, as in "pass --no-profile"."""

    @abstractmethod
    def throttling(self) -> str | None:
        """What has held the device back since this was last asked, if anything has."""

    @abstractmethod
    def spin_kernel(self) -> Callable[[float], object]:
        """A kernel that lasts the microseconds that it is given, plus its own start-up."""

    @abstractmethod
    def peak_bandwidth_gb_s(self, filled: torch.Tensor | None = None) -> float:
        """Measured now. To save memory, it may read the `filled` bytes instead of a buffer of its own."""

    def peak_update_gb_s(self, filled: torch.Tensor | None = None) -> float:
        """The same for memory that is read and written back, with both counted. `filled` keeps its values."""
        return self.peak_bandwidth_gb_s(filled)

    def peak_gflop_s(self, dtype: torch.dtype) -> tuple[float, float]:
        """Measured now, for matrix products and for convolutions. By default only convolutions may use TF32."""
        side, channels = self.peak_matrix_side, self.peak_matrix_side // 4
        generator = torch.Generator(self.torch_device).manual_seed(0)
        draw = functools.partial(torch.randn, dtype=dtype, device=self.torch_device, generator=generator)
        matrix = draw(side, side)
        product_s = self._best_time_s(functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix)))
        image = draw(1, 64, 64, channels).permute(0, 3, 1, 2)
        window = draw(channels, 2, 2, channels).permute(0, 3, 1, 2)
        convolution_s = self._best_time_s(functools.partial(torch.conv2d, image, window))
        return 2 * side**3 / product_s / 1e9, 2 * 63 * 63 * 4 * channels**2 / convolution_s / 1e9

    def is_emptied_by(self, flush_bytes: int) -> bool:
        return flush_bytes >= 2 * (self.cache_bytes or 0)

    def clock_mhz(self) -> int | None:
        return None

    def highest_clock_mhz(self) -> int | None:
        return None

    def unwatched_notice(self) -> Notice | None:
        """A warning if its clocks and limits should be readable, and are not."""
        return None

    @property
    def runs_quantized_bags(self) -> bool:
        """Whether torch's fused operators for integer embedding rows are safe on it."""
        return True

    @property
    def resident_threads(self) -> int:
        """How many threads it can have under way at once."""
        return torch.get_num_threads()

    def queued_time_us(self, work: Callable[[], object]) -> float:
        """The time of one run of `work`, taken without the profiler."""
        start_ns = time.perf_counter_ns()
        work()
        self.synchronize()
        return (time.perf_counter_ns() - start_ns) / 1e3

    def other_clocks(self) -> list[OtherClock]:
        return []

    def as_current(self) -> contextlib.AbstractContextManager[Any]:
        """Code that names no device runs on this one meanwhile."""
        return contextlib.nullcontext()

    def utilisation_pct(self) -> int | None:
        return None

    def driver(self) -> str:
        return ""

    @property
    def kind(self) -> str:
        return self.torch_device.type

    def environment(self) -> Environment:
        versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip}
        return current_environment(
            {name: str(version) for name, version in versions.items() if version},
            device_type=self.kind,
            device_name=self.name,
            driver=self.driver(),
            threads=torch.get_num_threads(),
        )

    def _best_time_s(self, work: Callable[[], object]) -> float:
        best_s, trials = math.inf, 0
        deadline_s = time.perf_counter() + _TRIAL_S
        while trials < _LEAST_TRIALS or time.perf_counter() < deadline_s:
            best_s, trials = min(best_s, self.queued_time_us(work) / 1e6), trials + 1
        return best_s
