"""Whether two runs of a model gave the same outputs."""

from typing import Any

import torch

from kbench.torch_private import tensors_in

_ROUNDING_STEPS, _LEAST_TOLERANCE = 8, 1e-3


def outputs_agree(first: Any, second: Any) -> bool:
    """Floats may differ by as much as summing in another order would explain."""
    ours, theirs = tensors_in(first), tensors_in(second)
    return len(ours) == len(theirs) and all(map(_tensors_agree, ours, theirs))


def _tensors_agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    share = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(first.dtype).eps)
    scale = first.float().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first.float(), second.float(), rtol=0, atol=share * scale, equal_nan=True)
