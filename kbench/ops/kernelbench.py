"""Problems and candidates in KernelBench's format, as they are."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.families.check.values import reseed
from kbench.families.memory import check_fits
from kbench.families.problem import Problem
from kbench.imports import load_module
from kbench.ops.constants import constant_names, override_constants, syntax_of
from kbench.ops.job import split_location
from kbench.ops.source import ProblemSource
from kbench.timing.devices.device import Device
from kbench.torch_private import map_tensors, tensors_in

_WEIGHT_SEED = 42


class KernelBenchProblem(ProblemSource):
    """Its axes are the constants that the user overrides, and `dtype`, which casts the model and its inputs."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.name, self._path = path.stem, path
        self._modules: dict[tuple[Path, str], ModuleType] = {}
        constants = constant_names(syntax_of(path))
        self.settable = list(dict.fromkeys([*constants, "dtype"]))
        self.axes = {name: [torch.float32 if name == "dtype" else None] for name in overrides if name in self.settable}

    def problem_at(self, point: Mapping[str, Any], device: Device) -> Problem:
        self._module = module = self._load(self._path, point)
        check_fits(self._size_bytes(), device)

        def inputs() -> Any:
            with _made_on(device):
                return map_tensors(functools.partial(_placed, point, device), list(module.get_inputs()))

        return Problem(inputs=inputs, reference=self._built(module.Model, point, device))

    def candidate_at(self, location: str, point: Mapping[str, Any], device: Device) -> Callable[..., Any]:
        path, chosen = split_location(location)
        model_class = getattr(self._load(path, point), chosen or "ModelNew", None)
        if model_class is None:
            raise BadInputError(f"{path.name} has no class {chosen or 'ModelNew'}")
        return self._built(model_class, point, device)

    def _load(self, path: Path, point: Mapping[str, Any]) -> ModuleType:
        """Candidates often repeat the problem's constants, so they get the same overrides."""
        values = {name: value for name, value in point.items() if name != "dtype"}
        key = path, repr(values)
        if key not in self._modules:  # a file may build or register operators as it loads
            self._modules[key] = load_module(str(path), functools.partial(override_constants, values))
        return self._modules[key]

    def _built(self, model_class: Any, point: Mapping[str, Any], device: Device) -> torch.nn.Module:
        """Weights match only because each constructor starts from the same seed. Models stay in training mode."""
        reseed(_WEIGHT_SEED)
        arguments = self._init_arguments()
        reseed(_WEIGHT_SEED)
        return model_class(*arguments).to(device=device.torch_device, dtype=point.get("dtype"))

    def _init_arguments(self) -> list[Any]:
        return list(getattr(self._module, "get_init_inputs", list)())

    def _size_bytes(self) -> int:
        """Of the inputs, found without making them. 0 if they need real values."""
        with contextlib.suppress(Exception), torch.device("meta"):
            return sum(tensor.nbytes for tensor in tensors_in(list(self._module.get_inputs())))
        return 0


def _made_on(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Drawing gigabytes on the host for each call would take far longer than the calls."""
    return contextlib.nullcontext() if device.runs_kernels_on_host else device.torch_device


def _placed(point: Mapping[str, Any], device: Device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device=device.torch_device, dtype=point.get("dtype") if tensor.is_floating_point() else None)
