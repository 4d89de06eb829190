"""Your own benchmark: a reference, its candidates, and the shapes to try.

kbench ops examples/ops_rms_norm.py
"""

import torch

import kbench


def eager(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def by_norm(x, weight):
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) ** 2 / x.shape[-1]
    return x * torch.rsqrt(mean_square + 1e-6).to(x.dtype) * weight


@kbench.benchmark(rows=[8, 128], dim=[1024], dtype=[torch.float32, torch.bfloat16])
def rms_norm(rows, dim, dtype, device):
    def inputs():
        return torch.randn(rows, dim, dtype=dtype, device=device), torch.randn(dim, dtype=dtype, device=device)

    return kbench.Problem(
        inputs=inputs, reference=eager, candidates={"by_norm": by_norm}, bytes=(2 * rows + 1) * dim * dtype.itemsize
    )
