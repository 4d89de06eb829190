"""The CPU as a device: its kernels are torch's outermost operators, and other native code."""

import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from kbench.results.environment import cpu_name
from kbench.timing.devices.device import Device
from kbench.timing.spins import operator_spin
from kbench.torch_private import light_range
from kbench.trace.attribute import Call, cpu_calls
from kbench.trace.events import Event, Trace

_FIRST_CPU = Path("/sys/devices/system/cpu/cpu0")
_CGROUP = Path("/sys/fs/cgroup")
_FLUSH_CACHE_MULTIPLE = 4  # a last-level cache holds on to some lines against a plain stream
_FLUSH_BYTES_IF_UNKNOWN = 512 << 20
_PIECE_BYTES_PER_THREAD = 8 << 20
_STREAMING_PASSES = 4
_THROTTLE_COUNTERS = {
    "the container's CPU quota": (_CGROUP / "cpu.stat", r"nr_throttled (\d+)"),
    "heat": (_FIRST_CPU / "thermal_throttle/package_throttle_count", r"(\d+)"),
}


class Cpu(Device):
    profiler_activity = None
    memory_event_types = (0,)
    runs_kernels_on_host = True
    profiler_slows_later_calls = False
    has_streams = False
    has_graphs = False
    pads_rows = False
    memory_line_bytes = 64
    wake_up_us = 500
    settling_us = 4000  # after scalar code, a Zen 3 takes 3 ms to run a matrix product at its full speed
    peak_matrix_side = 512
    test_spins_us = (100, 300)

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._throttle_counts = _throttle_counts()

    @classmethod
    def open(cls, index: int | None) -> "Cpu":
        return cls()

    @property
    def name(self) -> str:
        return cpu_name()

    @property
    def cache_bytes(self) -> int | None:
        return _largest_cache_bytes()

    @property
    def flush_bytes(self) -> int:
        return _FLUSH_CACHE_MULTIPLE * self.cache_bytes if self.cache_bytes else _FLUSH_BYTES_IF_UNKNOWN

    def free_memory_bytes(self) -> int:
        available = psutil.virtual_memory().available
        container_limit = _number_in(_CGROUP / "memory.max", r"(\d+)")
        if container_limit is None:
            return available
        return min(available, container_limit - (_number_in(_CGROUP / "memory.stat", r"anon (\d+)") or 0))

    def synchronize(self) -> None:
        """An operator has finished when it returns."""

    def call_range(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return light_range(name)

    def pad_capture(self, attempt: int) -> None:
        """Operators are recorded on the thread that runs them, and none is lost."""

    def calls_in(self, trace: Trace, ranges: Sequence[Event], input_keys: Sequence[Hashable]) -> list[Call]:
        return cpu_calls(trace, ranges)

    def why_records_get_lost(self, way_out: str) -> str:
        return "Does the measured code start or stop a profiler of its own?"

    def spin_kernel(self) -> Callable[[float], object]:
        return operator_spin()

    def peak_bandwidth_gb_s(self, filled: torch.Tensor | None = None) -> float:
        """A streaming read by torch's current threads."""
        return self._streaming_gb_s(self._words_to_stream(filled), torch.Tensor.sum)

    def peak_update_gb_s(self, filled: torch.Tensor | None = None) -> float:
        return 2 * self._streaming_gb_s(self._words_to_stream(filled), lambda words: words.bitwise_or_(0))

    def _streaming_gb_s(self, words: torch.Tensor, visit: Callable[[torch.Tensor], object]) -> float:
        """A whole pass outlasts a time slice, so a busy machine slows every one. Most of its pieces go undisturbed."""
        pieces = words.tensor_split(max(1, words.nbytes // (_PIECE_BYTES_PER_THREAD * torch.get_num_threads())))
        visit(words)  # leaves the first pieces out of the cache
        rates_gb_s = [
            piece.nbytes / self.queued_time_us(functools.partial(visit, piece)) / 1e3
            for piece in pieces * _STREAMING_PASSES
        ]
        return float(np.quantile(rates_gb_s, 0.75))  # the very quickest may have been partly in cache

    def _words_to_stream(self, filled: torch.Tensor | None) -> torch.Tensor:
        if filled is None or len(filled) < self.flush_bytes:
            filled = torch.from_numpy(np.ones(self.flush_bytes, np.uint8))  # NumPy asks for huge pages
        return filled[: min(len(filled), 2 * self.flush_bytes) // 8 * 8].view(torch.int64)

    def peak_gflop_s(self, dtype: torch.dtype) -> tuple[float, float]:
        """Products and convolutions use the same units here, so the better figure stands for both."""
        best = max(super().peak_gflop_s(dtype))
        return best, best

    def throttling(self) -> str | None:
        before, self._throttle_counts = self._throttle_counts, _throttle_counts()
        return next((cause for cause, count in self._throttle_counts.items() if count != before[cause]), None)


@functools.cache
def _largest_cache_bytes() -> int | None:
    sizes_kib = [_number_in(path, r"(\d+)K") or 0 for path in _FIRST_CPU.glob("cache/index*/size")]
    return max(sizes_kib, default=0) * 1024 or None


def _throttle_counts() -> dict[str, int | None]:
    return {cause: _number_in(*source) for cause, source in _THROTTLE_COUNTERS.items()}


def _number_in(path: Path, pattern: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, path.read_text()):
            return int(match[1])
    return None
