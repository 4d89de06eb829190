"""A tile is as many columns as the registers can sum. These are the steps on one, for numba code to call."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from kbench.embeddings.cpu import vectors
from kbench.embeddings.cpu.intrinsics import emit_prefetch, instruction, pointer_to
from kbench.embeddings.cpu.records import Variant
from kbench.embeddings.cpu.target import Registers
from kbench.embeddings.cpu.vectors import F16, F32, Decoder
from kbench.embeddings.formats import CACHE_LINE_BYTES


class _Sums(types.Type):
    """Vectors of floats that numba code passes about as one value, and LLVM keeps in registers."""

    def __init__(self, lane_counts: Sequence[int]) -> None:
        self.llvm_type = ir.LiteralStructType([ir.VectorType(F32, lanes) for lanes in lane_counts])
        super().__init__(f"Sums{tuple(lane_counts)}")


@register_model(_Sums)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, sums: _Sums) -> None:
        super().__init__(manager, sums, sums.llvm_type)


class Tile:
    """A row wider than one tile takes `count` passes over each bag, the last overlapping the one before."""

    def __init__(self, variant: Variant, registers: Registers) -> None:
        self._variant, self._format = variant, variant.row_format
        # Where codes are unpacked from bytes, a register of bytes becomes one vector that spans several.
        span = 1 if registers.converts_unsigned else self._format.values_per_byte
        lanes, accumulators = registers.lanes * span, registers.accumulators // span
        row_vectors = math.ceil(variant.dim / lanes)
        self.count = 1 if variant.output_dtype == "int8" else math.ceil(row_vectors / accumulators)
        self.columns = min(variant.dim, math.ceil(row_vectors / self.count) * lanes)
        self._stretches = vectors.cover(self.columns, lanes)
        self._decoders = [Decoder(self._format, stretch, registers.converts_unsigned) for stretch in self._stretches]
        # One more vector sums each row's scale and bias, so that the bias is added once per bag.
        self._header_sum = len(self._stretches)
        sums = _Sums([stretch.lanes for stretch in self._stretches] + [2])

        address, factor = types.int64, types.float32
        self.zeros = instruction(sums)(lambda builder: ir.Constant(sums.llvm_type, None))
        self.add_row = instruction(sums, sums, address, types.int64, factor)(self._add_row)
        self.store = instruction(types.void, sums, address, factor)(self._store)
        self.copy_row = instruction(types.void, address, address)(self._copy_row)
        self.prefetch = instruction(types.void, address)(self._prefetch)

    @property
    def line_offsets(self) -> list[int]:
        """As few offsets as touch every cache line of the tile, in any row of an aligned table."""
        size_bytes, row_bytes = self._format.byte_of(self.columns), self._format.byte_of(self._variant.dim)
        step_bytes = self.columns * self._format.bits // 8 if self.count > 1 else 0
        latest_start = CACHE_LINE_BYTES - math.gcd(step_bytes, row_bytes - size_bytes, row_bytes, CACHE_LINE_BYTES)
        lines = math.ceil((latest_start + size_bytes) / CACHE_LINE_BYTES)
        return [min(line * CACHE_LINE_BYTES, size_bytes - 1) for line in range(lines)]

    def _add_row(
        self, builder: ir.IRBuilder, sums: ir.Value, row: ir.Value, skip_bytes: ir.Value, weight: ir.Value
    ) -> ir.Value:
        multiplier = vectors.splat(builder, weight, 2)
        if self._format.is_quantized:
            header = builder.fpext(vectors.load(builder, F16, 2, row, 0), multiplier.type)
            multiplier = builder.fmul(header, multiplier)
            total = builder.fadd(builder.extract_value(sums, self._header_sum), multiplier)
            sums = builder.insert_value(sums, total, self._header_sum)
        for number, decoder in enumerate(self._decoders):
            values = decoder.emit(builder, builder.add(row, skip_bytes))
            scale = vectors.shuffled(builder, multiplier, [0] * values.type.count)
            total = vectors.multiply_add(builder, values, scale, builder.extract_value(sums, number))
            sums = builder.insert_value(sums, total, number)
        return sums

    def _store(self, builder: ir.IRBuilder, sums: ir.Value, output: ir.Value, factor: ir.Value) -> None:
        for number, (stretch, decoder) in enumerate(zip(self._stretches, self._decoders, strict=True)):
            lanes = stretch.lanes
            factors = vectors.splat(builder, factor, lanes)
            scale = builder.fmul(vectors.constant(F32, decoder.factors), factors)
            values = builder.extract_value(sums, number)
            if self._format.is_quantized:
                bias = vectors.shuffled(builder, builder.extract_value(sums, self._header_sum), [1] * lanes)
                values = vectors.multiply_add(builder, values, scale, builder.fmul(bias, factors))
            else:
                values = builder.fmul(values, scale)
            in_order = vectors.shuffled(builder, values, sorted(range(lanes), key=decoder.columns.__getitem__))
            vectors.store(builder, self._variant.output_dtype, in_order, output, stretch.column)

    def _copy_row(self, builder: ir.IRBuilder, row: ir.Value, output: ir.Value) -> None:
        to, source = (pointer_to(builder, ir.IntType(8), address) for address in (output, row))
        cgutils.raw_memcpy(builder, to, source, cgutils.intp_t(self._format.byte_of(self._variant.dim)), 1)

    def _prefetch(self, builder: ir.IRBuilder, start: ir.Value) -> None:
        for offset_bytes in self.line_offsets:
            emit_prefetch(builder, start, offset_bytes)
