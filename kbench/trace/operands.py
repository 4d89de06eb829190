"""The arguments of an operator's event, as the cost formulas read them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class ItemType(NamedTuple):
    name: str  # torch's
    bytes: int


# By Kineto's names. Compilers spell an integer in several ways.
FLOAT_TYPES = {
    "double": ItemType("float64", 8),
    "float": ItemType("float32", 4),
    "c10::Half": ItemType("float16", 2),
    "c10::BFloat16": ItemType("bfloat16", 2),
}
ITEM_TYPES = {
    **FLOAT_TYPES,
    **dict.fromkeys(("long", "long int", "long long", "long long int", "__int64"), ItemType("int64", 8)),
    **dict.fromkeys(("short", "short int"), ItemType("int16", 2)),
    **{"int": ItemType("int32", 4), "signed char": ItemType("int8", 1), "unsigned char": ItemType("uint8", 1)},
    "bool": ItemType("bool", 1),
    "c10::complex<float>": ItemType("complex64", 8),
    "c10::complex<double>": ItemType("complex128", 16),
    **{f"c10::Float8_{form}": ItemType(f"float8_{form}", 1) for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
}
_NO_TENSORS = ("", "Scalar", "ScalarList")


@dataclass(frozen=True)
class Operands:
    """Asking for what was not recorded, or for a tensor that is sparse or of an unknown type, raises an error."""

    shapes: Sequence[Any]
    kinds: Sequence[str]
    strides: Sequence[Any]
    values: Sequence[str]
    is_in_place: bool

    @classmethod
    def of(cls, name: str, args: Mapping[str, Any]) -> "Operands":
        shapes = args["Input Dims"]
        strides = args.get("Input Strides", [None] * len(shapes))  # torch has recorded them since 2.4
        return cls(shapes, args["Input type"], strides, args.get("Concrete Inputs", []), name.endswith("_"))

    def value(self, position: int) -> Any:
        return json.loads(self.values[position].lower())

    def is_given(self, position: int) -> bool:
        return position < len(self.kinds) and self.kinds[position] != ""

    def item_type(self, position: int) -> ItemType:
        return ITEM_TYPES[self.kinds[position]]

    def count(self, position: int) -> int:
        return math.prod(self.shapes[position])

    def size_bytes(self, position: int) -> int:
        """Of a new tensor like this one."""
        return self.count(position) * self.item_type(position).bytes

    def read_bytes(self, *positions: int) -> int:
        """Of the tensors among these. One with no dimensions often stands for a plain number, and counts for none."""
        return sum(
            values_read(self.shapes[position], self.strides[position]) * self.item_type(position).bytes
            for position in positions
            if self.shapes[position] and self.kinds[position] not in _NO_TENSORS
        )


def values_read(shape: Sequence[int], strides: Sequence[int] | None) -> int:
    """A dimension of stride 0 is broadcast, and read once. A sparse tensor has no strides, which is an error."""
    steps = [1] * len(shape) if strides is None else strides
    return math.prod(size for size, stride in zip(shape, steps, strict=True) if stride or not size)
