"""A copy of a layer's activations: the most that a kernel bound by memory can reach."""

import torch

from kbench.families.problem import Problem
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES, HIDDEN_SIZES, TOKENS


def eager(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@benchmark(rows=TOKENS, dim=HIDDEN_SIZES, dtype=DTYPES)
def copy(rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Problem:
    """Its backward pass hands the gradient on as it is, and so moves nothing."""
    return Problem(
        inputs=lambda: torch.randn(rows, dim, dtype=dtype, device=device),
        reference=eager,
        bytes=2 * rows * dim * dtype.itemsize,
    )
