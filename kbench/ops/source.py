"""Where a table's problems come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from kbench.families.problem import Problem
from kbench.timing.devices.device import Device


class ProblemSource(ABC):
    name: str
    axes: Mapping[str, Any]
    compiles_by_default = False

    @abstractmethod
    def problem_at(self, point: Mapping[str, Any], device: Device) -> Problem: ...

    @abstractmethod
    def candidate_at(self, location: str, point: Mapping[str, Any], device: Device) -> Callable[..., Any]:
        """What the candidate file at `location` offers for the problem last made."""
