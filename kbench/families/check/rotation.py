"""The argument tuples that calls cycle through. The tensors stay, and their values change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.families.check.values import as_tensor, copy_of, is_identical, is_writable, named_leaves
from kbench.timing.case import Arguments


class Rotation:
    """All candidates share it, so it takes the memory of one."""

    def __init__(self, draws: Sequence[Callable[[], Arguments]], needs_fixed_addresses: bool) -> None:
        self.draws = draws  # one for each slot, since slots may differ in size
        self.slots = [copy_of(draw()) for draw in draws]
        self.next_slot = 0  # for a step that picks its own arguments
        self._needs_fixed_addresses = needs_fixed_addresses

    def fill(self, slot: int, arguments: Arguments) -> None:
        old, new = named_leaves(self.slots[slot], "input"), named_leaves(arguments, "input")
        if old.keys() == new.keys() and all(_fits(old[label], new[label]) for label in old):
            for label, leaf in old.items():
                if (target := as_tensor(leaf)) is not None:
                    target.copy_(as_tensor(new[label]))  # type: ignore[arg-type]
        elif self._needs_fixed_addresses:
            raise BadInputError("a CUDA graph needs dense inputs whose shapes and plain numbers never change")
        else:
            self.slots[slot] = copy_of(arguments)

    def discard(self) -> None:
        """After a candidate that may have changed more than values, such as strides, or holds on to the tensors."""
        self.slots[:] = [copy_of(draw()) for draw in self.draws]


def _fits(old: Any, new: Any) -> bool:
    target, source = as_tensor(old), as_tensor(new)
    if target is None or source is None:
        return target is source and is_identical(old, new)
    return is_writable(target) and is_writable(source) and _form(target) == _form(source)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
