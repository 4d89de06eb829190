"""Where a stage runs and how it is timed: on a GPU, a stream of its own with events round each step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kbench.timing.devices.device import Device
from kbench.torch_private import map_tensors

Step = Callable[[Any], Any]


class HostSpan(NamedTuple):
    duration_ns: int

    def wait(self) -> None:
        """There is nothing to wait for: on the CPU, a step has finished when it returns."""

    def duration_ms(self) -> float:
        return self.duration_ns / 1e6


class StreamSpan(NamedTuple):
    start: torch.cuda.Event
    end: torch.cuda.Event

    def wait(self) -> None:
        self.end.synchronize()

    def duration_ms(self) -> float:
        return self.start.elapsed_time(self.end)


Span = HostSpan | StreamSpan


class HostLane:
    def run(self, step: Step, value: Any, after: Span | None) -> tuple[Any, Span]:
        start_ns = time.perf_counter_ns()
        value = step(value)
        return value, HostSpan(time.perf_counter_ns() - start_ns)


class StreamLane:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def run(self, step: Step, value: Any, after: Span | None) -> tuple[Any, Span]:
        """Launches `step` to run once `after`, which made `value` on another stream, has ended."""
        span = StreamSpan(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if isinstance(after, StreamSpan):
                self._stream.wait_event(after.end)
                _mapped(self._claim, value)
            span.start.record(self._stream)
            value = step(value)
            span.end.record(self._stream)
        return value, span

    def _claim(self, tensor: torch.Tensor) -> torch.Tensor:
        """Record this stream's use, or the allocator could reuse the memory while this stream still reads it."""
        if tensor.device == self._device:
            tensor.record_stream(self._stream)
        return tensor


Lane = HostLane | StreamLane


def new_lane(device: Device) -> Lane:
    return StreamLane(device.torch_device) if device.has_streams else HostLane()


def pinned(value: Any) -> Any:
    """Only a copy from pinned memory overlaps compute. What is pinned already stays as it is."""
    return _mapped(lambda tensor: tensor.pin_memory(), value)


def copied(value: Any, device: torch.device | str) -> Any:
    """Launches the copies on the current stream. Towards the host, torch pins the buffers itself."""
    return _mapped(lambda tensor: tensor.to(device, non_blocking=True), value)


def _mapped(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Common structures bypass pytree, which would be much of the pipeline's cost per request."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return tuple([_mapped(function, item) for item in value]) if type(value) is tuple else map_tensors(function, value)
