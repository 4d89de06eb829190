"""Names, copies and seeds the values that go into a call and come out of it."""

import copy
import dataclasses
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kbench.torch_private import map_leaves

Named = dict[str, Any]  # leaves by their place, such as output[1]['mean']

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Its own sequence, which a candidate that seeds torch cannot rewind. The start is fixed, so that a failure repeats.
private_random = random.Random(0)


def named_leaves(nested: Any, name: str) -> Named:
    """A list and a tuple with the same items give the same names."""
    parts: Mapping[str, Any]
    if isinstance(nested, Mapping):
        parts = {f"{name}[{key!r}]": value for key, value in nested.items()}
    elif isinstance(nested, tuple | list):
        parts = {f"{name}[{place}]": value for place, value in enumerate(nested)}
    elif dataclasses.is_dataclass(nested) and name.startswith("output"):
        parts = {f"{name}.{field.name}": getattr(nested, field.name) for field in dataclasses.fields(nested)}
    else:
        return {name: nested}
    return {label: leaf for place, part in parts.items() for label, leaf in named_leaves(part, place).items()}


def as_tensor(leaf: Any) -> torch.Tensor | None:
    """A view of a tensor or of an array of numbers."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        can_share = leaf.flags.writeable and all(stride >= 0 for stride in leaf.strides)
        return torch.from_numpy(leaf if can_share else leaf.copy())
    return None


def input_tensors(arguments: Any) -> dict[str, torch.Tensor]:
    views = {label: as_tensor(leaf) for label, leaf in named_leaves(arguments, "input").items()}
    return {label: view for label, view in views.items() if view is not None}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_writable(tensor: torch.Tensor) -> bool:
    """An expanded tensor is not."""
    return is_dense(tensor) and all(step or size <= 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def copy_of(arguments: Any) -> Any:
    """With the same strides, and sharing memory among themselves as the originals do."""
    memo: dict[int, Any] = {}
    copies: dict[int, Any] = {}

    def copied(leaf: Any) -> Any:
        if id(leaf) not in copies:
            if isinstance(leaf, torch.Tensor):
                copies[id(leaf)] = copy.deepcopy(leaf.detach(), memo).requires_grad_(leaf.requires_grad)
            else:
                copies[id(leaf)] = leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf
        return copies[id(leaf)]

    return map_leaves(copied, arguments)


def readable(leaf: Any, copies: bool) -> Any:
    """Numbers in any form become a plain contiguous tensor. Other values stay as they are."""
    if isinstance(leaf, bool | int | float | complex | np.number | np.bool_):
        return torch.tensor(leaf)
    tensor = as_tensor(leaf)
    if tensor is None:
        return leaf
    if not is_dense(tensor):
        tensor = torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor.to_dense()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.clone(memory_format=torch.contiguous_format) if copies else tensor.contiguous()


def subclass_of(leaf: Any) -> type | None:
    is_subclass = isinstance(leaf, torch.Tensor | np.ndarray) and type(leaf) not in (*_PLAIN_TYPES, np.ndarray)
    return type(leaf) if is_subclass else None


def is_identical(first: Any, second: Any) -> bool:
    """Bit for bit, so a NaN equals itself."""
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return first is second or (type(first) is type(second) and repr(first) == repr(second))
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not is_dense(first):
        first, second = readable(first, copies=False), readable(second, copies=False)
    if first.is_floating_point():
        first, second = (tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize]) for tensor in (first, second))
    return torch.equal(first, second)


def reseed(seed: int | None = None) -> int:
    """Seeds every global generator, by default with a number not used before, and returns the seed."""
    seed = private_random.getrandbits(32) if seed is None else seed
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed)
    return seed
