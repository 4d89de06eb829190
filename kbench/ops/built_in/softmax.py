"""Softmax over rows as wide as a context, and as Llama 2's vocabulary."""

import torch

from kbench.families.problem import Problem
from kbench.ops.axes import ByDevice
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES


def eager(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=-1)


@benchmark(rows=ByDevice(host=[8, 128], accelerator=[16, 4096]), dim=[1024, 32000], dtype=DTYPES)
def softmax(rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Problem:
    tensor_bytes = rows * dim * dtype.itemsize
    return Problem(
        inputs=lambda: torch.randn(rows, dim, dtype=dtype, device=device),
        reference=eager,
        bytes=2 * tensor_bytes,
        flops=5 * rows * dim,  # maximum, subtract, exponential, sum and divide
        backward_bytes=3 * tensor_bytes,
        backward_flops=4 * rows * dim,
    )
