"""Runs a reference in float64, whatever types it names or holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kbench.torch_private import map_leaves

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_NARROWING = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class InFloat64(TorchFunctionMode):
    """Widens every operand and result. A narrow tensor, such as a weight, is replaced by one copy throughout."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the original keeps its id taken

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NARROWING:
            func = torch.Tensor.double
        if getattr(func, "__name__", "") != "__get__":  # asking for a shape needs no copy
            args, kwargs = map_leaves(self.widened, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        return self.widened(result) if isinstance(result, torch.Tensor) else result

    def widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, torch.Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]
