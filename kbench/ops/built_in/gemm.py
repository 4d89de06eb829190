"""A linear layer's product, at the widths of GPT-2's and Llama 3 8B's projections."""

import torch

from kbench.families.problem import Problem
from kbench.ops.axes import ByDevice
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES


def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


@benchmark(
    m=ByDevice(host=[8, 128], accelerator=[16, 4096]),
    n=ByDevice(host=[768, 3072], accelerator=[4096, 14336]),
    k=ByDevice(host=[768], accelerator=[4096]),
    dtype=DTYPES,
)
def gemm(m: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> Problem:
    def inputs() -> tuple[torch.Tensor, ...]:
        return torch.randn(m, k, dtype=dtype, device=device), torch.randn(k, n, dtype=dtype, device=device)

    return Problem(
        inputs=inputs,
        reference=eager,
        bytes=(m * k + k * n + m * n) * dtype.itemsize,
        flops=2 * m * n * k,
        backward_bytes=(2 * m * k + 2 * k * n + m * n) * dtype.itemsize,
        backward_flops=4 * m * n * k,
    )
