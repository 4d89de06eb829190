"""What a trace holds of one call's arguments. Nothing leaves this file but numbers and torch's own types."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch

from kbench.families.family import Declined
from kbench.trace.operands import ITEM_TYPES

Number = bool | int | float
_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]

_DTYPES = {kind: getattr(torch, item.name) for kind, item in ITEM_TYPES.items()}


@dataclass(frozen=True)
class RecordedTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None where it is contiguous, or they were not recorded
    dtype: torch.dtype | None  # None in a list, whose types are not recorded


@dataclass(frozen=True)
class Unrecorded:
    """A value that the trace leaves out. `kind` is "Scalar" or "ScalarList", or "" for None and all other types."""

    kind: str
    may_be_list: bool = False  # a trace without scalars gives a list of them no kind


Recorded = RecordedTensor | list[RecordedTensor] | Number | tuple[Number, ...] | Unrecorded


class _Columns(msgspec.Struct):
    kinds: list[str] = msgspec.field(name="Input type")
    shapes: list[list[Any]] = msgspec.field(name="Input Dims")
    strides: list[list[Any]] = msgspec.field(name="Input Strides", default_factory=list)
    texts: list[str] = msgspec.field(name="Concrete Inputs", default_factory=list)


def recorded_arguments(args: Mapping[str, Any]) -> list[Recorded]:
    """`args` are those of an operator's event. Raises Declined if they cannot be read."""
    if not args.get("Input type"):
        raise Declined("the types of its arguments were not recorded")
    try:
        columns = msgspec.convert(args, _Columns)
        absent: list[Any] = [None] * len(columns.kinds)
        strides, texts = columns.strides or absent, columns.texts or absent
        return [_argument(*entry) for entry in zip(columns.kinds, columns.shapes, strides, texts, strict=True)]
    except (msgspec.ValidationError, ValueError) as error:
        raise Declined("its recorded arguments are damaged") from error


def _argument(kind: str, shape: list[Any], strides: list[Any] | None, text: str | None) -> Recorded:
    if kind == "TensorList":
        if not shape:
            raise Declined("its list of tensors was not recorded, as happens beyond 30 of them")
        return [_tensor(*entry, None) for entry in zip(shape, strides or [None] * len(shape), strict=True)]
    if kind in _DTYPES:
        return _tensor(shape, strides, _DTYPES[kind])
    if kind == "Scalar" and text:
        return _number(text)
    if kind == "ScalarList" and text:
        return tuple(_number(item) for item in text.strip("[]").split(",") if item.strip())
    if kind in ("", "Scalar", "ScalarList"):
        return Unrecorded(kind, may_be_list=text is None)
    raise Declined("it takes a tensor of a type that kbench cannot make")


def _tensor(shape: Any, strides: Any, dtype: torch.dtype | None) -> RecordedTensor:
    sizes = msgspec.convert(shape, tuple[_Size, ...])
    steps = msgspec.convert(strides, tuple[_Size, ...] | None)
    if steps is not None and len(steps) != len(sizes):
        raise Declined("it takes a sparse tensor, whose values were not recorded")
    is_contiguous = steps == tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return RecordedTensor(sizes, None if is_contiguous else steps, dtype)


def _number(text: str) -> Number:
    text = text.strip()
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.removeprefix("-").isdecimal() else float(text)
