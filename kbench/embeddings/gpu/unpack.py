"""How a thread of the Triton kernel adds up the values in its words. It keeps a sum for each place in a word.

An integer code costs one mask and one multiply-add. Left where it lies in the low 24 bits of a word, it is already
a float32: the subnormal number code * 2 ** (shift - 149). GPUs multiply those exactly and at full speed, and the
power of two is taken out once, after the last row.
"""

import triton
import triton.language as tl

_LINEAR_BITS = tl.constexpr(24)
_SUBNORMAL_EXPONENT = tl.constexpr(149)
# Every float16 scale times 2 ** 100 is finite, and its product with a code is a normal number.
_SCALE_EXPONENT = tl.constexpr(100)
# A scale times a weight can have any size, so there the code is made larger instead, for one more instruction.
_CODE_EXPONENT = tl.constexpr(126)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _value(words: tl.tensor, PLACE: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """The value at one place of each word; of an integer row, the code as a subnormal number."""
    if ROW.bits == 32:
        value = words.to(tl.float32, bitcast=True)
    elif ROW.bits == 16:
        value = _half(words >> (16 * PLACE))
    elif ROW.is_fp8:
        byte = (words << (24 - 8 * PLACE)) >> 24
        value = ((byte << ROW.fp8_shift) & ROW.fp8_mask).to(tl.float32, bitcast=True) * ROW.fp8_factor
    else:
        shift: tl.constexpr = ROW.bits * PLACE % _LINEAR_BITS.value
        low_bits = words.to(tl.uint32, bitcast=True) >> (ROW.bits * PLACE - shift)
        value = (low_bits & (((1 << ROW.bits) - 1) << shift)).to(tl.float32, bitcast=True)
    return value


@triton.jit
def add_row(sums: tl.tuple, bias_sum: tl.tensor, row: tl.tuple, ROW: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    per_word: tl.constexpr = ROW.per_word
    words, header, factor = row
    if ROW.header_words:
        bias_sum += _half(header >> 16) * factor
        factor = _half(header) * factor
    if ROW.has_codes and not CONFIG.is_weighted:
        factor *= 2.0**_SCALE_EXPONENT.value
    added = ()
    for place in tl.static_range(per_word):
        value = _value(words, place, ROW)
        if ROW.has_codes and CONFIG.is_weighted:
            value *= 2.0**_CODE_EXPONENT.value
        added += (sums[place] + value * factor,)
    return added, bias_sum


@triton.jit
def in_columns(sums: tl.tuple, bias_sum: tl.tensor, ROW: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The finished sums, in the order of the output's columns."""
    per_word: tl.constexpr = ROW.per_word
    if ROW.has_codes:
        exponent: tl.constexpr = _SUBNORMAL_EXPONENT - (_CODE_EXPONENT if CONFIG.is_weighted else _SCALE_EXPONENT)
        finished = ()
        for place in tl.static_range(per_word):
            finished += (sums[place] * 2.0 ** (exponent - ROW.bits * place % _LINEAR_BITS.value) + bias_sum,)
        sums = finished
    return _interleaved(sums)


@triton.jit
def _interleaved(by_place: tl.tuple) -> tl.tensor:
    if len(by_place) == 1:
        joined = by_place[0]
    else:
        pairs = ()
        for place in tl.static_range(len(by_place) // 2):
            pairs += (tl.interleave(by_place[place], by_place[place + len(by_place) // 2]),)
        joined = _interleaved(pairs)
    return joined
