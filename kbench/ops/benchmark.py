"""`kbench.benchmark`: a function that makes a problem, and the axes to make it over."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kbench.errors import BadInputError
from kbench.families.functions import settings_from
from kbench.families.problem import Problem
from kbench.families.run import run_family
from kbench.imports import load_module
from kbench.ops.axes import checked_axes
from kbench.ops.family import OpsFamily
from kbench.ops.job import BUDGET_MS, WARMUP_MS, OpsJob, split_location
from kbench.ops.source import ProblemSource
from kbench.report.ops import OpsResults, measured_or_failed
from kbench.report.printable import PrintableResult
from kbench.results.store import hand_to_collector
from kbench.timing.devices.device import Device

_load_once = functools.cache(load_module)  # a candidate file may build an extension as it loads


def benchmark(function: Callable[..., Problem] | None = None, /, **axes: Any) -> Any:
    """Marks a function that takes one value of each axis, and `device` if it likes, and returns a `Problem`."""
    return Benchmark(function, axes) if function else functools.partial(Benchmark, axes=axes)


class Benchmark(ProblemSource):
    def __init__(self, function: Callable[..., Problem], axes: Mapping[str, Any]) -> None:
        self.function, self.name, self.axes = function, function.__name__, checked_axes(axes)
        self.__doc__ = function.__doc__
        signature = inspect.signature(function)
        self._takes_device = "device" in signature.parameters
        try:
            signature.bind(**self._arguments(self.axes, None))
        except TypeError as error:
            raise BadInputError(f"{self.name} does not fit its axes: {error}") from error

    def __call__(
        self, *, mode: str = "forward", tolerance: float | None = None, compile: bool | None = None, **options: Any
    ) -> OpsResults:
        """Run the table. An option is an axis, with its values, or a setting of `kbench.measure`."""
        overrides = {name: options.pop(name) for name in self.axes if name in options}
        defaults = {"budget_ms": BUDGET_MS} | ({} if "warmup_runs" in options else {"warmup_ms": WARMUP_MS})
        try:
            timing = settings_from(defaults | options)
        except BadInputError as error:
            raise BadInputError(f"{self.name} has the axes {', '.join(self.axes) or 'none'}, and {error}") from error
        job = OpsJob(
            target=self.name, timing=timing, mode=mode, overrides=overrides, tolerance=tolerance, with_compile=compile
        )
        results = run_family(OpsFamily([self], job))
        hand_to_collector(measured_or_failed(results))
        return OpsResults(map(PrintableResult.of, results))

    def problem_at(self, point: Mapping[str, Any], device: Device) -> Problem:
        problem = self.function(**self._arguments(point, device.torch_device))
        if not isinstance(problem, Problem):
            raise BadInputError(f"it returned a {type(problem).__name__}, not a kbench.Problem")
        return problem

    def candidate_at(self, location: str, point: Mapping[str, Any], device: Device) -> Callable[..., Any]:
        path, chosen = split_location(location)
        module = _load_once(str(path.resolve()))
        names = [chosen] if chosen else [self.name, "candidate"]
        for name in names:
            if callable(function := getattr(module, name, None)):
                return function
        raise BadInputError(f"{path.name} has no function {' or '.join(map(repr, names))}")

    def _arguments(self, point: Mapping[str, Any], device: object) -> dict[str, Any]:
        return {**point, "device": device} if self._takes_device else dict(point)
