"""A benchmark's axes, and the points that they span."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.families.functions import plain_params
from kbench.results.result import Params
from kbench.timing.devices.device import Device

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_TAKEN_NAMES = ("candidate", "phase", "device")
_MOST_POINTS = 10_000


@dataclass(frozen=True)
class ByDevice:
    """An axis whose default values suit the device."""

    host: Sequence[Any]
    accelerator: Sequence[Any]


def checked_axes(axes: Mapping[str, Any]) -> dict[str, Any]:
    """A single value becomes an axis of one."""
    checked = {}
    for name, values in axes.items():
        if name in _TAKEN_NAMES:
            raise BadInputError(f"an axis cannot be called {name}, which kbench sets itself")
        checked[name] = values if isinstance(values, ByDevice) else _listed(values)
        if not checked[name]:
            raise BadInputError(f"the axis {name} has no values")
    return checked


def points_of(axes: Mapping[str, Any], overrides: Mapping[str, Any], device: Device) -> list[dict[str, Any]]:
    chosen = {}
    for name, values in axes.items():
        if isinstance(values, ByDevice):
            values = values.host if device.runs_kernels_on_host else values.accelerator
        if name in overrides:
            values = [_like(value, values, name) for value in _listed(overrides[name])]
        chosen[name] = values
    combinations = list(itertools.islice(itertools.product(*chosen.values()), _MOST_POINTS + 1))
    if len(combinations) > _MOST_POINTS:
        raise BadInputError(f"the axes span over {_MOST_POINTS:,} points; narrow them with --set")
    points = [dict(zip(chosen, values, strict=True)) for values in combinations]
    return [point for place, point in enumerate(points) if point not in points[:place]]


def params_of(point: Mapping[str, Any]) -> Params:
    return plain_params({name: _shown(value) for name, value in point.items()})


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range) else [values]


def _shown(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    is_nested = isinstance(value, tuple | list) and any(isinstance(item, tuple | list) for item in value)
    return str(value) if is_nested or isinstance(value, dict) else getattr(value, "__name__", value)


def _like(value: Any, defaults: Sequence[Any], axis: str) -> Any:
    """`value`, which may be text from the command line, as the kind of thing that the axis holds."""
    if all(isinstance(default, torch.dtype) for default in defaults) and not isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.")
        if not isinstance(dtype := getattr(torch, _SHORT_DTYPES.get(name, name), None), torch.dtype):
            raise BadInputError(f"--set {axis}: {value} is no dtype; use a name such as float32 or bfloat16")
        return dtype
    if all(type(default) is int and default > 0 for default in defaults) and (type(value) is not int or value < 0):
        raise BadInputError(f"--set {axis}: {value!r} is not a size")
    return next((default for default in defaults if isinstance(value, str) and _shown(default) == value), value)
