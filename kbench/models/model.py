"""A loaded model with its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kbench.torch_private import map_tensors

Inputs = tuple[Any, ...]


@dataclass
class Model:
    module: torch.nn.Module
    draw_inputs: Callable[[torch.Generator], Inputs]  # one batch, in any float type and on any device
    batch_size: int | None
    sequence_length: int | None = None
    distinct_inputs: int = 1  # more where the values decide which memory is read
    dtype: torch.dtype | None = None
    load_ms: float = 0.0

    def inputs(self, seed: int = 0, device: torch.device | str = "cpu") -> Inputs:
        """The arguments for one call of the module."""

        def converted(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, self.dtype if tensor.is_floating_point() else None)

        return map_tensors(converted, self.draw_inputs(torch.Generator().manual_seed(seed)))


class ByKeyword(torch.nn.Module):
    """Calls a module with its arguments by name."""

    def __init__(self, inner: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, tuple(names)

    def forward(self, *inputs: Any) -> Any:
        return self.inner(**dict(zip(self.names, inputs, strict=True)))
