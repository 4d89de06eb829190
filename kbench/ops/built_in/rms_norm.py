"""Root-mean-square normalisation, as Llama computes it."""

import torch

from kbench.families.problem import Problem
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES, HIDDEN_SIZES, TOKENS


def eager(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


@benchmark(rows=TOKENS, dim=HIDDEN_SIZES, dtype=DTYPES)
def rms_norm(rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Problem:
    return Problem(
        inputs=lambda: [torch.randn(shape, dtype=dtype, device=device) for shape in ((rows, dim), (dim,))],
        reference=eager,
        bytes=(2 * rows + 1) * dim * dtype.itemsize,
        flops=4 * rows * dim,  # square, sum, normalise and weight
        backward_bytes=(3 * rows + 2) * dim * dtype.itemsize,
        backward_flops=9 * rows * dim,
    )
