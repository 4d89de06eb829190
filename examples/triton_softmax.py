"""A Triton kernel as a candidate for a built-in family:

kbench ops softmax --candidate examples/triton_softmax.py

Without a GPU, set TRITON_INTERPRET=1. That checks the kernel, but its times are the interpreter's.
"""

import torch
import triton
import triton.language as tl

import kbench


@triton.jit
def softmax_rows(source, target, dim, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * dim + columns
    values = tl.load(source + places, mask=columns < dim, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, axis=0))
    tl.store(target + places, powers / tl.sum(powers, axis=0), mask=columns < dim)


def softmax(x):
    rows, dim = x.shape
    if dim > 32768 or x.requires_grad:
        raise kbench.Declined("it is a forward pass for rows that fit in one block")
    out = torch.empty_like(x)
    softmax_rows[(rows,)](x, out, dim, BLOCK=triton.next_power_of_2(dim), num_warps=8)
    return out
