"""Random rows whose values are all finite and near one."""

import numpy as np

from kbench.embeddings.formats import RowFormat
from kbench.embeddings.spec import TableSpec

_FP16_ONE = 0x3C00


def random_rows(spec: TableSpec, count: int, bits: np.random.BitGenerator) -> np.ndarray:
    size_bytes = count * spec.row_bytes
    rows = bits.random_raw(size_bytes // 8 + 1).view(np.uint8)[:size_bytes].reshape(count, -1)
    row_format = spec.format
    # Random bits with the exponent pinned: far quicker than drawing floats and rounding them.
    if row_format.is_quantized:
        header = rows[:, : row_format.header_bytes].view(np.uint32)
        header &= 0x03FF_03FF
        header |= _scale_and_bias_exponents(row_format)
    elif row_format.name == "fp8":
        rows &= _fp8_mask(row_format)
    else:
        keep, exponent = (0x87FF, 0x3800) if row_format.name == "fp16" else (0x80FF_FFFF, 0x3F00_0000)
        values = rows.view(f"u{row_format.bits // 8}")
        values &= keep  # magnitudes from 0.5 to 2
        values |= exponent
    return rows


def _scale_and_bias_exponents(row_format: RowFormat) -> int:
    """Codes then span 1 to 2, from a bias between -0.5 and -1, so that sums stay near zero."""
    scale = _FP16_ONE - (row_format.bits << 10)
    bias = 0x8000 | (_FP16_ONE - (1 << 10))
    return bias << 16 | scale


def _fp8_mask(row_format: RowFormat) -> int:
    """Clears the high exponent bits that would give values of 4 or more."""
    kept_exponent_bits = min(row_format.exponent_bits, (row_format.exponent_bias + 2).bit_length() - 1)
    return 0x80 | (1 << (kept_exponent_bits + row_format.mantissa_bits)) - 1
