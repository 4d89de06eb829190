"""Finds the GradScaler or DistributedDataParallel under which a step in the backward pass would go wrong.

Neither tells a module that it is there, so they are sought among the process's objects.
"""

import gc
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from kbench.errors import BadInputError


class _Census:
    """The live objects of some classes. A search takes long, so it is repeated only when one has come or gone."""

    def __init__(self, *bases: type) -> None:
        self._bases, self._classes = bases, bases
        self._members: list[weakref.ref[Any]] = []
        self._reference_counts: list[int] = []
        self._number = 0

    def number(self) -> int:
        """Rises with each search. Every instance and subclass holds a reference to its class, which betrays it."""
        is_current = list(map(sys.getrefcount, self._classes)) == self._reference_counts
        if not is_current or (self._members and None in map(operator.call, self._members)):
            self._classes = tuple(_with_subclasses(self._bases))
            self._members = list(map(weakref.ref, _instances(self._classes)))
            self._reference_counts = list(map(sys.getrefcount, self._classes))
            self._number += 1
        return self._number

    def members(self) -> list[Any]:
        self.number()
        return [found for member in self._members if (found := member()) is not None]


_WRAPPERS = _Census(GradScaler, DistributedDataParallel)
_OPTIMIZERS = _Census(torch.optim.Optimizer)


class WrapperCheck:
    """Refuses a module's step that would go wrong. It looks again only when the answer may have changed."""

    def __init__(self) -> None:
        self._passed: dict[bool | None, int] = {}  # the number of the census, by whether the scaler was enabled

    def __call__(self, bags: torch.nn.Module, scaler: GradScaler | None) -> None:
        is_enabled = None if scaler is None else scaler.is_enabled()
        if self._passed.get(is_enabled) == _WRAPPERS.number():
            return
        if _find_fault(bags, scaler):
            gc.collect()  # the culprit may be garbage
            if fault := _find_fault(bags, scaler):
                raise BadInputError(fault)
        self._passed[is_enabled] = _WRAPPERS.number()


def _find_fault(bags: torch.nn.Module, scaler: GradScaler | None) -> str | None:
    wrappers = _WRAPPERS.members()
    if any(isinstance(found, DistributedDataParallel) and _replicates(found, bags) for found in wrappers):
        return (
            "DistributedDataParallel cannot train TrainableBags, since the ranks do not share the rows' gradients; "
            "wrap only the rest of the model, and give each rank tables of its own"
        )
    if scaler is None and any(isinstance(found, GradScaler) and found.is_enabled() for found in wrappers):
        return (
            "this process has a GradScaler, whose scale would reach the rows of TrainableBags; "
            "set bags.grad_scaler = scaler, or GradScaler(enabled=False) if this loss is not scaled"
        )
    if scaler is not None and scaler.is_enabled() and not _is_optimized(bags):
        return (
            "the GradScaler would not hear of an overflow in the rows' gradient; "
            "add bags.parameters() to an optimizer that it steps"
        )
    return None


def _replicates(wrapper: DistributedDataParallel, bags: torch.nn.Module) -> bool:
    if not hasattr(wrapper, "reducer") or wrapper.process_group.size() == 1:  # its constructor may have failed
        return False
    own = set(bags.buffers())
    return any(
        buffer in own and name not in wrapper.parameters_to_ignore for name, buffer in wrapper.module.named_buffers()
    )


def _is_optimized(bags: torch.nn.Module) -> bool:
    groups = (group for optimizer in _OPTIMIZERS.members() for group in getattr(optimizer, "param_groups", ()))
    return set(bags.parameters(recurse=False)) <= {weight for group in groups for weight in group["params"]}


def _instances(classes: tuple[type, ...]) -> list[Any]:
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _with_subclasses(bases: Iterable[type]) -> list[type]:
    return [kind for base in bases for kind in (base, *_with_subclasses(base.__subclasses__()))]
