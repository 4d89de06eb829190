"""Descriptions of tables and of a lookup in them. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from kbench.embeddings.formats import (
    DEFAULT_FP8_EXPONENT_BIAS,
    DEFAULT_FP8_EXPONENT_BITS,
    GPU_ROW_ALIGNMENT_BYTES,
    OUTPUT_BYTES,
    RowFormat,
)
from kbench.errors import BadInputError

MAX_DIM = 1 << 16
MAX_ROWS = (1 << 31) - 1
PRUNED = -1  # as an index, or in a remapping: adds nothing to its bag
POOLINGS = ("sum", "mean", "none")
# By FBGEMM's number. Its modes 4 to 6 are other implementations of the first three.
BOUNDS_CHECKS = ("raise", "warn", "ignore", "none", "ignore", "warn", "raise")


@dataclass(frozen=True)
class TableSpec:
    """A table of `rows` stored rows, each of `dim` values."""

    rows: int
    dim: int
    row_type: str = "int4"
    fp8_exponent_bits: int = DEFAULT_FP8_EXPONENT_BITS
    fp8_exponent_bias: int = DEFAULT_FP8_EXPONENT_BIAS

    def __post_init__(self) -> None:
        for name, most in (("rows", MAX_ROWS), ("dim", MAX_DIM)):
            size = getattr(self, name)
            if not (isinstance(size, Integral) and 1 <= int(size) <= most):
                raise BadInputError(f"{name} must be a whole number from 1 to {most:,}, not {size!r}")
            object.__setattr__(self, name, int(size))  # NumPy's int32 would overflow in a byte count
        if self.dim % self.format.values_per_byte:
            raise BadInputError(
                f"{self.row_type} packs {self.format.values_per_byte} values in a byte, so a dimension "
                f"must be a multiple of that, and {self.dim} is not"
            )

    @property
    def format(self) -> RowFormat:
        return RowFormat(self.row_type, self.fp8_exponent_bits, self.fp8_exponent_bias)

    @property
    def row_bytes(self) -> int:
        return self.format.byte_of(self.dim)

    def row_stride_bytes(self, on_gpu: bool) -> int:
        return round_up(self.row_bytes, GPU_ROW_ALIGNMENT_BYTES if on_gpu else 1)


@dataclass(frozen=True)
class Lookup:
    """What a call computes from its rows, and what it does about a bad index."""

    pooling: str = "sum"
    output_dtype: str = "fp16"
    bounds_check: str = "raise"

    def __post_init__(self) -> None:
        for name, choices in (("pooling", POOLINGS), ("output_dtype", OUTPUT_BYTES), ("bounds_check", BOUNDS_CHECKS)):
            if getattr(self, name) not in choices:
                raise BadInputError(f"{name} {getattr(self, name)!r} is none of {', '.join(dict.fromkeys(choices))}")

    @property
    def is_pooled(self) -> bool:
        return self.pooling != "none"

    def check_fits(self, specs: Sequence[TableSpec]) -> None:
        if not self.is_pooled and len({spec.dim for spec in specs}) > 1:
            raise BadInputError("without pooling, every table needs the same dimension")
        if self.output_dtype == "int8" and (self.is_pooled or any(spec.row_type != "int8" for spec in specs)):
            raise BadInputError("int8 output is the stored row itself, so it needs int8 rows and no pooling")

    def columns_of(self, spec: TableSpec) -> int:
        return spec.row_bytes if self.output_dtype == "int8" else spec.dim

    def output_columns(self, specs: Sequence[TableSpec]) -> int:
        return sum(map(self.columns_of, specs if self.is_pooled else specs[:1]))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
