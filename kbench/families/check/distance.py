"""How far one tensor is from another, relative to its scale. Works in pieces, so it needs little memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from kbench.families.check.values import is_identical

_LEAST_PIECE = 1 << 17
_MOST_PIECES = 128


@dataclass(frozen=True)
class Distance:
    worst: float = 0.0  # of one element, over its own size plus the scale round it
    typical: float = 0.0  # the root mean square of the differences, over the scale
    worst_place: int = 0  # in the flattened tensor
    unequal_count: int = 0


def is_exact(tensor: torch.Tensor) -> bool:
    """Whether its type has no rounding."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def scale_of(tensor: torch.Tensor) -> float:
    """The root mean square of its finite values."""
    squares = sum(float(piece.nan_to_num(0, 0, 0).square_().sum()) for piece in _pieces(tensor, 1))
    return math.sqrt(squares / max(1, tensor.numel()))


def is_finite(tensor: torch.Tensor) -> bool:
    return is_exact(tensor) or all(bool(piece.isfinite().all()) for piece in _pieces(tensor, 1))


def distance(actual: torch.Tensor, expected: torch.Tensor, least_scale: float = 0.0) -> Distance:
    """Of contiguous tensors with one shape. An infinity or a NaN is right only where the same one is expected."""
    if is_identical(actual, expected):
        return Distance()
    if is_exact(expected):
        unequal = (actual != expected).view(-1)
        count = int(unequal.count_nonzero())
        return Distance(math.inf, count / len(unequal), int(unequal.view(torch.uint8).argmax()), count)

    scale = max(scale_of(expected), least_scale, math.ulp(0.0))
    kind = torch.finfo(actual.dtype)
    finest_step = kind.tiny * kind.eps  # values near zero cannot be closer than this
    width = expected.shape[-1] if expected.dim() > 1 and expected.shape[-1] <= _LEAST_PIECE else 1
    worst, worst_place, squares, start = 0.0, 0, 0.0, 0
    for own, wanted in zip(_pieces(actual, width), _pieces(expected, width), strict=True):
        gaps, sizes = _gaps(own, wanted)
        gaps.sub_(finest_step).clamp_(min=0)
        squares += float(gaps.square().sum())
        # Rounding errors grow with a row's values, as in the first rows of causal attention.
        row_scales = sizes.square().mean(dim=1, keepdim=True).sqrt_().clamp_(min=scale) if width > 1 else scale
        errors = gaps.div_(sizes.add_(row_scales)).view(-1)
        if (largest := float(errors.max())) > worst:
            worst, worst_place = largest, start + int(errors.argmax())
        start += len(errors)
    return Distance(worst, math.sqrt(squares / max(1, start)) / scale, worst_place // (1 + expected.is_complex()))


def worst_element_text(actual: torch.Tensor, expected: torch.Tensor, found: Distance) -> str:
    index = [int(number) for number in np.unravel_index(found.worst_place, expected.shape)]
    own, wanted = (tensor.view(-1)[found.worst_place].item() for tensor in (actual, expected))
    form = "" if is_exact(expected) else ".7g"
    return f"{f'at {index} ' if index else ''}it is {own:{form}} where the reference has {wanted:{form}}"


def _gaps(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The size of each difference, and of each expected value."""
    gaps, sizes = (actual - expected).abs_(), expected.abs()
    if not math.isfinite(gaps.sum()):
        agrees = (actual == expected) | (actual.isnan() & expected.isnan())
        gaps = gaps.nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)
        sizes.nan_to_num_(0, 0)
    return gaps, sizes


def _pieces(tensor: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
    """Rows of that width, in float64."""
    if tensor.numel():
        rows = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1, width)
        for piece in rows.split(max(_LEAST_PIECE, tensor.numel() // _MOST_PIECES) // width):
            yield piece.double()
