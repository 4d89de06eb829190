"""How a result was measured."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

SCHEDULER = "scheduler"  # the yardstick that is a factor, where the others are times


class Method(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A field that does not apply is None, and is left out of the file."""

    timer: str | None = None  # kineto, wall, stream events or recorded
    inputs: int | None = None  # how many distinct inputs the calls rotated through
    stopped_by: str | None = None

    # Kernel measurements
    cache: str | None = None  # warm or cold
    cache_state: str | None = None  # the same in words, with the sizes
    cuda_graph: bool | None = None
    profiler_attached_earlier: bool | None = None
    captures: int | None = None
    retries: int | None = None
    clock_mhz: float | None = None  # the median while kernel time was taken; with no profiler, while wall time was
    lowest_clock_mhz: float | None = None
    wall_clock_mhz: float | None = None
    throttled_retakes: int | None = None
    tiling: str | None = None  # of kbench's GPU kernel
    limited_by: str | None = None  # of an embedding lookup: arithmetic, or the bandwidth or latency of memory or cache
    event_cost_ns: float | None = None
    yardsticks: dict[str, float] | None = None  # on the CPU: how slow the machine was meanwhile, by several measures
    mostly_unseen: bool | None = None  # only in files of 0.1.0, which could miss a call's work; see Result.time_metric

    # Checked kernels
    timed_outputs_checked: int | None = None
    precision: str | None = None  # torch's settings for float32 products and convolutions
    output_group: int | None = None  # with no reference: functions whose outputs agree share a number

    # Operators rebuilt from a trace
    recorded_on: str | None = None  # the device behind recorded_time_us

    # Serving
    outputs_checked: bool | None = None
    profiled_new_tokens: int | None = None  # the kernel table is of a generation cut to this length
    warmup_requests: int | None = None
    token_source: str | None = None
    timed_from: str | None = None
    withheld: list[str] | None = None  # metrics that were measured and left out, as kbench's own delays distort them

    # Where the run stands among many
    pair: int | None = None  # only in files of 0.1.0
    sweep_point: str | None = None

    # Users read it like the object in the result file: method["timer"], method.get("cache"), dict(method).

    def keys(self) -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name) is not None]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in self]

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.items()).get(name, default)

    def __getitem__(self, name: str) -> Any:
        return dict(self.items())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def updated(self, fields: Mapping[str, Any]) -> "Method":
        return msgspec.structs.replace(self, **fields)
