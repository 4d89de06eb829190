"""Layer normalisation with a weight and a bias."""

import torch

from kbench.families.problem import Problem
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES, HIDDEN_SIZES, TOKENS


def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps=1e-5)


@benchmark(rows=TOKENS, dim=HIDDEN_SIZES, dtype=DTYPES)
def layer_norm(rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Problem:
    return Problem(
        inputs=lambda: [torch.randn(shape, dtype=dtype, device=device) for shape in ((rows, dim), (dim,), (dim,))],
        reference=eager,
        bytes=(2 * rows + 2) * dim * dtype.itemsize,
        flops=7 * rows * dim,  # sum, subtract, square, sum, normalise, weight and bias
        backward_bytes=(3 * rows + 3) * dim * dtype.itemsize,
        backward_flops=13 * rows * dim,
    )
