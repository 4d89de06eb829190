"""All that differs between timing on a CPU and on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property

import torch

from kbench.results.environment import Environment, current_environment
from kbench.trace.attribute import Call
from kbench.trace.events import Event, Trace


class LostRecordsError(Exception):
    """A capture is not whole. Another one may be."""


class Device(ABC):
    # Whether work runs apart from the host. Such a device's profiler slows launches for good once it
    # has attached, loses records as its runs add up, and costs nothing inside a kernel.
    is_asynchronous: bool

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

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
    def pad_capture(self, attempt: int) -> None:
        """Run disposable work at either end of a capture, where profilers lose records."""

    @abstractmethod
    def calls_in(self, trace: Trace, ranges: Sequence[Event], input_keys: Sequence[Hashable]) -> list[Call]:
        """The work of each range. Raises LostRecordsError if the capture is not whole."""

    @abstractmethod
    def throttling(self) -> str | None:
        """What has held the device back since this was last asked, if anything has."""

    def is_emptied_by(self, flush_bytes: int) -> bool:
        return flush_bytes >= 2 * (self.cache_bytes or 0)

    def clock_mhz(self) -> int | None:
        return None

    def driver(self) -> str:
        return ""

    @cached_property
    def _versions(self) -> dict[str, str]:
        versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip}
        return {name: str(version) for name, version in versions.items() if version}

    def environment(self) -> Environment:
        on_rocm = self.torch_device.type == "cuda" and torch.version.hip
        return current_environment(
            self._versions,
            device_type="rocm" if on_rocm else self.torch_device.type,
            device_name=self.name,
            driver=self.driver(),
            threads=torch.get_num_threads(),
        )
