"""A language model's loss for each token, over the vocabularies of Llama 2, GPT-2 and Llama 3."""

import torch

from kbench.families.problem import Problem
from kbench.ops.axes import ByDevice
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES


def eager(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


@benchmark(
    rows=ByDevice(host=[8, 64], accelerator=[1024, 4096]),
    classes=ByDevice(host=[32000, 50257], accelerator=[32000, 128256]),
    dtype=DTYPES,
)
def cross_entropy(rows: int, classes: int, dtype: torch.dtype, device: torch.device) -> Problem:
    def inputs() -> tuple[torch.Tensor, ...]:
        return torch.randn(rows, classes, dtype=dtype, device=device), torch.randint(classes, (rows,), device=device)

    logit_bytes, row_bytes = rows * classes * dtype.itemsize, rows * (torch.int64.itemsize + dtype.itemsize)
    return Problem(
        inputs=inputs,
        reference=eager,
        bytes=logit_bytes + row_bytes,
        flops=4 * rows * classes,  # maximum, subtract, exponential and sum
        backward_bytes=2 * logit_bytes + row_bytes,
        backward_flops=3 * rows * classes,
    )
