"""A CUDA or ROCm GPU as a device: its kernels are what the call launched."""

import time
from collections.abc import Hashable, Sequence

import torch

from kbench.errors import KbenchError
from kbench.timing.device import Device, LostRecordsError
from kbench.timing.nvml import Nvml
from kbench.trace.attribute import Call, device_calls
from kbench.trace.completeness import lost_records
from kbench.trace.events import Event, Trace

_PAD_RANGE = "kbench padding"
_PAD_KERNELS = 16
_PAD_S = 0.002
_PAD_GROWTH = 6
_INFINITY_CACHE_BYTES = 256 << 20  # behind the L2 of AMD's MI300, and not among the device's properties


class Cuda(Device):
    is_asynchronous = True

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self._properties = torch.cuda.get_device_properties(index)
        with torch.inference_mode(False):  # it outlives the caller's mode
            self._pad_operand = torch.zeros(1, device=self.torch_device)
        self.nvml = Nvml(str(self._properties.uuid))

    @property
    def name(self) -> str:
        return self._properties.name

    @property
    def cache_bytes(self) -> int:
        has_infinity_cache = torch.version.hip and self._properties.gcnArchName.startswith(("gfx942", "gfx95"))
        return _INFINITY_CACHE_BYTES if has_infinity_cache else self._properties.L2_cache_size

    @property
    def flush_bytes(self) -> int:
        return 2 * max(self.cache_bytes, _INFINITY_CACHE_BYTES if torch.version.hip else 0)

    def free_memory_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return torch.cuda.mem_get_info(self.torch_device)[0] + cached

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def pad_capture(self, attempt: int) -> None:
        # The first records of a run go missing by count, and those near its ends by time.
        growth = _PAD_GROWTH**attempt
        time.sleep(_PAD_S * growth)
        with torch.autograd.profiler.record_function(_PAD_RANGE):
            for _ in range(_PAD_KERNELS * growth):
                self._pad_operand.add_(1)
        self.synchronize()
        time.sleep(_PAD_S * growth)

    def calls_in(self, trace: Trace, ranges: Sequence[Event], input_keys: Sequence[Hashable]) -> list[Call]:
        # Kernels known to have run at both ends show that recording began in time and lasted.
        pads = device_calls(trace, (event for event in trace.host_ranges if event.name == _PAD_RANGE))
        if not any(pad.work for pad in pads):
            raise LostRecordsError("no GPU kernel was recorded at all")
        if not all(pad.work for pad in pads):
            raise LostRecordsError("the start or the end of the capture is missing")
        calls = device_calls(trace, ranges)
        self._check_ran_here(calls, pads[0].work[0])
        if problem := lost_records(trace, calls, input_keys):
            raise LostRecordsError(problem)
        return calls

    def throttling(self) -> str | None:
        return self.nvml.active_limit()

    def clock_mhz(self) -> int | None:
        return self.nvml.clock_mhz()

    def driver(self) -> str:
        return self.nvml.driver() or ""

    def _check_ran_here(self, calls: Sequence[Call], own_kernel: Event) -> None:
        """Only this GPU is synchronised and flushed. It is known by its row, as ROCm numbers GPUs otherwise."""
        if any(event.pid != own_kernel.pid for call in calls for event in call.work):
            raise KbenchError(
                f"the call ran work on another GPU than {self.torch_device}; "
                'kbench times one GPU: name it, as in device="cuda:1"'
            )
