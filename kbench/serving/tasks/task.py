"""The steps that every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.models.model import Inputs
from kbench.results.result import Params
from kbench.serving.schemas import BenchmarkRequest
from kbench.torch_private import map_tensors


@dataclass(eq=False, kw_only=True)
class Work:
    """One request, ready for the model."""

    inputs: Inputs
    rows: int
    batch_key: Hashable = None  # works with equal keys may share a call
    is_abandoned: bool = False
    steps_ms: dict[str, list[float]] = field(default_factory=dict)  # parts of its compute

    @property
    def can_run_again(self) -> bool:
        return True


class Task(ABC):
    """By default, a batch is its requests' tensors joined along the first dimension."""

    request_type: type
    params: Params

    @abstractmethod
    def prepare(self, request: Any) -> Work:
        """Raises BadInputError, naming the field, for what the model cannot take."""

    @abstractmethod
    def predict(self, *inputs: Any) -> Any: ...

    @abstractmethod
    def reply(self, work: Work, outputs: Any) -> dict[str, Any]: ...

    @abstractmethod
    def example(self) -> Work:
        """A request to warm up with."""

    @abstractmethod
    def dummy_request(self, options: BenchmarkRequest, seed: int) -> Any: ...

    def benchmark_params(self, options: BenchmarkRequest) -> Params:
        """What the dummy requests add to a result's identity. Raises BadInputError if there can be none."""
        if options.input_schema_kwargs:
            raise BadInputError("input_schema_kwargs: this task takes none")
        return {}

    def for_profile(self, work: Work) -> Params:
        """Cuts `work` to a size that a profiler can hold, and says how."""
        return {}

    def collate(self, works: Sequence[Work]) -> Inputs:
        if len(works) == 1:
            return works[0].inputs
        return tuple(torch.cat(tensors) for tensors in zip(*(work.inputs for work in works), strict=True))

    def split(self, outputs: Any, works: Sequence[Work]) -> list[Any]:
        if len(works) == 1:
            return [outputs]
        parts, start = [], 0
        for work in works:
            rows = slice(start, start := start + work.rows)
            parts.append(map_tensors(lambda tensor: tensor[rows], outputs))  # noqa: B023
        return parts
