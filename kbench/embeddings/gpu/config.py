"""What the Triton kernel is specialised on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kbench.embeddings.formats import RowFormat
from kbench.embeddings.gpu.tiling import Tiling
from kbench.embeddings.spec import Lookup, TableSpec

_WIDEST_STORE_COLUMNS = 8


@dataclass(frozen=True)
class RowLayout:
    """A RowFormat in the kernel's terms."""

    bits: int
    per_word: int
    header_words: int = 0
    has_codes: bool = False
    is_fp8: bool = False
    fp8_shift: int = 0
    fp8_mask: int = 0
    fp8_factor: float = 1.0

    @classmethod
    def of(cls, row_format: RowFormat, lookup: Lookup) -> "RowLayout":
        bits = row_format.bits
        if row_format.name == "fp8":
            shift, mask, factor = row_format.fp8_widening(8, 23)
            return cls(bits, 32 // bits, 0, False, True, shift, mask - (1 << 32), factor)  # the mask as an int32
        # For int8 output the header is four more bytes to copy.
        header_words = 0 if lookup.output_dtype == "int8" else row_format.header_bytes // 4
        return cls(bits, 32 // bits, header_words, row_format.is_quantized)


@dataclass(frozen=True, kw_only=True)
class Config:
    rows: tuple[RowLayout, ...]
    row_count: int
    features: int
    output_columns: int
    column_multiple: int  # of every table's width, so that stores can be wide
    # The fields of a Tiling, which Triton 3.6 cannot read through a second attribute.
    words: int
    bags: int
    parts: int
    rows_in_flight: int
    chunks: int  # tiles across the widest row
    is_pooled: bool
    is_mean: bool
    is_weighted: bool
    is_remapped: bool
    checks_bounds: bool
    reports_faults: bool


def row_layouts(features: Sequence[TableSpec], lookup: Lookup) -> tuple[RowLayout, ...]:
    """The distinct ones. The kernel has a routine for each."""
    return tuple(dict.fromkeys(RowLayout.of(spec.format, lookup) for spec in features))


def row_words(features: Sequence[TableSpec], lookup: Lookup) -> list[int]:
    """For each feature, the 32-bit words of a row that follow its header."""
    return [math.ceil(lookup.columns_of(spec) * spec.format.bits / 32) for spec in features]


def configure(
    features: Sequence[TableSpec], lookup: Lookup, is_weighted: bool, is_remapped: bool, tiling: Tiling
) -> Config:
    rows = row_layouts(features, lookup)
    return Config(
        rows=rows,
        row_count=len(rows),
        features=len(features),
        output_columns=lookup.output_columns(features),
        column_multiple=math.gcd(_WIDEST_STORE_COLUMNS, *map(lookup.columns_of, features)),
        words=tiling.words,
        bags=tiling.bags,
        parts=tiling.parts,
        rows_in_flight=tiling.rows_in_flight,
        chunks=math.ceil(max(row_words(features, lookup)) / tiling.words),
        is_pooled=lookup.is_pooled,
        is_mean=lookup.pooling == "mean",
        is_weighted=is_weighted,
        is_remapped=is_remapped,
        checks_bounds=lookup.bounds_check != "none",
        reports_faults=lookup.bounds_check in ("raise", "warn"),
    )
