"""A numba kernel as a candidate for a built-in family:

kbench ops rms_norm --candidate examples/numba_rms_norm.py
"""

import numba
import numpy as np
import torch

import kbench


@numba.njit(fastmath=True)
def normalise_rows(x, weight, out):
    rows, dim = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for column in range(dim):
            squares += x[row, column] * x[row, column]
        factor = np.float32(1 / np.sqrt(squares / dim + 1e-6))
        for column in range(dim):
            out[row, column] = x[row, column] * factor * weight[column]


def rms_norm(x, weight):
    if x.dtype != torch.float32 or not x.is_cpu or x.requires_grad:
        raise kbench.Declined("it is a forward pass for float32 on the CPU")
    out = torch.empty_like(x)
    normalise_rows(x.numpy(), weight.numpy(), out.numpy())
    return out
