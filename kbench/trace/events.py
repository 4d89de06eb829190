"""The events of a trace, sorted into the kinds that the analysis tells apart."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import msgspec

KERNEL = "kernel"
MEMCPY = "gpu_memcpy"
MEMSET = "gpu_memset"
API_CALL = "cuda_runtime"
OPERATOR = "cpu_op"
ANNOTATION = "user_annotation"

# Every category that counts, under its name since 2022. The others (gpu_user_annotation, cuda_sync,
# overhead, python_function) cover time that these cover already. ROCm uses the same names.
CATEGORIES = {
    **{name: name for name in (KERNEL, MEMCPY, MEMSET, API_CALL, OPERATOR, ANNOTATION)},
    "cuda_driver": API_CALL,
    "Kernel": KERNEL,
    "Memcpy": MEMCPY,
    "Memset": MEMSET,
    "Runtime": API_CALL,
    "Operator": OPERATOR,
}

_KERNEL_LAUNCH = re.compile(r"_*(cuda|cu|hip)\w*Launch\w*Kernel|hipLaunchByPtr|cudaLaunch$")
_GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
_COPY = re.compile(r"(cuda|cu|hip)Mem(cpy|set)")
_SYNC = re.compile(r"(cuda|cu|hip)(Device|Ctx|Stream)Synchronize")

# In a trace that kbench wrote, a timed call's range is named with this and then its case's label.
OWN_CALL_PREFIX = "call: "


class Args(msgspec.Struct, frozen=True, gc=False):
    # Events of other kinds put text under these keys.
    correlation: int | float | str | None = None
    device: int | float | str | None = None


class Event(msgspec.Struct, gc=False):
    """A complete ("X") event. The reader fills in the fields after `args`."""

    name: str = ""
    cat: str = ""
    ph: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: int | float = 0
    dur: int | float = 0
    args: Args = Args()
    start_ns: int = 0
    end_ns: int = 0
    position: int = 0  # in the file's list of events
    correlation: Any = None  # joins device work to the API call that launched it

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


@dataclass
class Trace:
    device_work: list[Event] = field(default_factory=list)  # kernels, copies and memsets
    api_calls: list[Event] = field(default_factory=list)
    host_ranges: list[Event] = field(default_factory=list)  # operators and annotations
    device_names: dict[int, str] = field(default_factory=dict)


def by_start(events: Iterable[Event]) -> list[Event]:
    """In order of time, a parent before the children that start with it."""
    # Two stable sorts on plain keys take half the time of one on tuples.
    return sorted(sorted(events, key=attrgetter("end_ns"), reverse=True), key=attrgetter("start_ns"))


def is_graph_launch(api_call: Event) -> bool:
    return _GRAPH_LAUNCH.match(api_call.name) is not None


def is_launch(api_call: Event) -> bool:
    return _is_launch_name(api_call.name)


@functools.lru_cache(maxsize=1024)
def _is_launch_name(name: str) -> bool:
    return bool(_KERNEL_LAUNCH.match(name) or _GRAPH_LAUNCH.match(name))


def is_copy(api_call: Event) -> bool:
    return _COPY.match(api_call.name) is not None


def is_sync(api_call: Event) -> bool:
    return _SYNC.match(api_call.name) is not None
