"""What the Triton kernel is specialised on, and the shape of its tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kbench.embeddings.formats import RowFormat
from kbench.embeddings.spec import Lookup, TableSpec

THREADS = 64  # of a program: two of NVIDIA's warps, or one of AMD's
_MOST_WORDS = 128
_MOST_BAGS = 32
_ROWS_IN_FLIGHT = 4
_WIDEST_STORE_COLUMNS = 8


@dataclass(frozen=True)
class RowLayout:
    """A RowFormat in the kernel's terms."""

    bits: int
    per_word: int
    header_words: int = 0
    is_fp8: bool = False
    fp8_shift: int = 0
    fp8_mask: int = 0
    fp8_factor: float = 1.0

    @classmethod
    def of(cls, row_format: RowFormat, lookup: Lookup) -> "RowLayout":
        bits = row_format.bits
        if row_format.name == "fp8":
            shift, mask, factor = row_format.fp8_widening(8, 23)
            return cls(bits, 32 // bits, 0, True, shift, mask - (1 << 32), factor)  # the mask as an int32
        # For int8 output the header is four more bytes to copy.
        return cls(bits, 32 // bits, 0 if lookup.output_dtype == "int8" else row_format.header_bytes // 4)


@dataclass(frozen=True, kw_only=True)
class Config:
    rows: tuple[RowLayout, ...]
    row_count: int
    features: int
    output_columns: int
    column_multiple: int  # of every table's width, so that stores can be wide
    words: int  # a tile's width
    bags: int  # and its height
    chunks: int  # tiles across the widest row
    rows_in_flight: int
    is_pooled: bool
    is_mean: bool
    is_weighted: bool
    is_remapped: bool
    checks_bounds: bool
    reports_faults: bool


def configure(features: Sequence[TableSpec], lookup: Lookup, is_weighted: bool, is_remapped: bool) -> Config:
    row_of = {spec: RowLayout.of(spec.format, lookup) for spec in features}
    rows = tuple(dict.fromkeys(row_of.values()))
    row_words = [math.ceil(lookup.columns_of(spec) / row_of[spec].per_word) for spec in features]
    # After a header, words lie only 4-byte aligned, and unpack to many sums each: a thread then takes one.
    words_a_thread = 1 if any(row.header_words for row in rows) else 4
    typical_words = sorted(row_words)[len(row_words) // 2]
    words = min(1 << (typical_words - 1).bit_length(), _MOST_WORDS, THREADS * words_a_thread)
    return Config(
        rows=rows,
        row_count=len(rows),
        features=len(features),
        output_columns=lookup.output_columns(features),
        column_multiple=math.gcd(_WIDEST_STORE_COLUMNS, *map(lookup.columns_of, features)),
        words=words,
        bags=min(THREADS * words_a_thread // words, _MOST_BAGS),
        chunks=math.ceil(max(row_words) / words),
        rows_in_flight=_ROWS_IN_FLIGHT if lookup.is_pooled else 1,
        is_pooled=lookup.is_pooled,
        is_mean=lookup.pooling == "mean",
        is_weighted=is_weighted,
        is_remapped=is_remapped,
        checks_bounds=lookup.bounds_check != "none",
        reports_faults=lookup.bounds_check in ("raise", "warn"),
    )
