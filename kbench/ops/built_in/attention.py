"""Causal self-attention, with the heads of GPT-2 and of Llama 3 8B."""

import torch

from kbench.families.problem import Problem
from kbench.ops.axes import ByDevice
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES


def eager(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


@benchmark(
    batch=ByDevice(host=[1], accelerator=[4]),
    heads=ByDevice(host=[12], accelerator=[32]),
    length=ByDevice(host=[128, 512], accelerator=[1024, 4096]),
    head_dim=ByDevice(host=[64], accelerator=[128]),
    dtype=DTYPES,
)
def attention(batch: int, heads: int, length: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Problem:
    def inputs() -> list[torch.Tensor]:
        return [torch.randn(batch, heads, length, head_dim, dtype=dtype, device=device) for _ in range(3)]

    tensor_bytes = batch * heads * length * head_dim * dtype.itemsize
    product_flops = 2 * batch * heads * head_dim * (length * (length + 1) // 2)  # the pairs that the mask leaves
    return Problem(
        inputs=inputs,
        reference=eager,
        bytes=4 * tensor_bytes,
        flops=2 * product_flops,
        backward_bytes=8 * tensor_bytes,  # reads the inputs, the output and its gradient, and writes three gradients
        backward_flops=5 * product_flops,  # one product computes the scores again
    )
