"""Portable LLVM vector code that decodes a stretch of a row into floats, and encodes sums for output."""

from dataclasses import dataclass

from llvmlite import ir

from kbench.embeddings.cpu.intrinsics import call_llvm, pointer_to
from kbench.embeddings.formats import OUTPUT_BYTES, RowFormat

F16, F32 = ir.HalfType(), ir.FloatType()
_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_BF16_NAN = 0x7FC0


@dataclass(frozen=True)
class Stretch:
    """The columns that one vector holds."""

    column: int
    lanes: int


def cover(columns: int, lanes: int) -> list[Stretch]:
    """Vectors over the columns. The last may overlap the one before it, so that none reads past the row."""
    while lanes > columns:
        lanes //= 2
    whole, rest = divmod(columns, lanes)
    stretches = [Stretch(number * lanes, lanes) for number in range(whole)]
    if rest:
        last_lanes = 1 << (rest - 1).bit_length()
        stretches.append(Stretch(columns - last_lanes, last_lanes))
    return stretches


def constant(item: ir.Type, values: list[int] | list[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(item, len(values)), values)


def shuffled(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, constant(_I32, lanes))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return shuffled(builder, single, [0] * lanes)


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.v{addend.type.count}f32", addend.type, left, right, addend)


def load(builder: ir.IRBuilder, item: ir.Type, lanes: int, address: ir.Value, offset_bytes: int) -> ir.Value:
    return builder.load(pointer_to(builder, ir.VectorType(item, lanes), address, offset_bytes), align=1)


class Decoder:
    """Loads a stretch as floats. For an integer row these are the codes, before scale and bias.

    Lane i then holds the stretch's column `columns[i]`, divided by `factors[i]`. Order and factor are
    corrected once per bag, which is cheaper than once per row.
    """

    def __init__(self, row_format: RowFormat, stretch: Stretch, converts_unsigned: bool) -> None:
        self._format, self._lanes = row_format, stretch.lanes
        self._offset_bytes = row_format.byte_of(stretch.column)
        self._floats = ir.VectorType(F32, stretch.lanes)
        self.columns, self.factors = list(range(stretch.lanes)), [1.0] * stretch.lanes
        bits = row_format.bits
        if bits < 8:
            # Codes stay where they lie in their word. In a word of 32 bits the last one fills the sign bit.
            self._word_bits = min(32 if converts_unsigned else 8, bits * stretch.lanes)
            self._words = bits * stretch.lanes // self._word_bits
            self._shifts = [lane // self._words * bits for lane in range(stretch.lanes)]
            self.columns = [
                (lane % self._words * self._word_bits + shift) // bits for lane, shift in enumerate(self._shifts)
            ]
            self.factors = [2.0**-shift for shift in self._shifts]
        elif row_format.name == "fp8" and row_format.exponent_bits < 5:
            self.factors = [row_format.fp8_widening(5, 10)[2]] * stretch.lanes

    def emit(self, builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
        if self._format.bits < 8:
            return self._unpack(builder, row)
        item = {"fp32": F32, "fp16": F16}.get(self._format.name, _I8)
        values = load(builder, item, self._lanes, row, self._offset_bytes)
        if self._format.name == "fp8":
            return self._widen_fp8(builder, values)
        if self._format.name == "int8":
            return builder.uitofp(values, self._floats)
        return values if item == F32 else builder.fpext(values, self._floats)

    def _unpack(self, builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
        """Every lane gets a copy of its word, which costs little or nothing in a load, and masks out its code."""
        lanes = ir.VectorType(_I32, self._lanes)
        if self._word_bits == 32:
            packed = builder.load(pointer_to(builder, ir.IntType(32 * self._words), row, self._offset_bytes), align=1)
            copies = builder.bitcast(splat(builder, packed, self._lanes // self._words), lanes)
        else:
            words = load(builder, ir.IntType(self._word_bits), self._words, row, self._offset_bytes)
            widened = builder.zext(words, ir.VectorType(_I32, self._words))
            # Without the fence LLVM masks first, and then widens once for each code rather than once per word.
            floats = builder.bitcast(widened, ir.VectorType(F32, self._words))
            fenced = call_llvm(builder, f"llvm.arithmetic.fence.v{self._words}f32", floats.type, floats)
            widened = builder.bitcast(fenced, widened.type)
            copies = shuffled(builder, widened, [lane % self._words for lane in range(self._lanes)])
        masks = [((1 << self._format.bits) - 1) << shift for shift in self._shifts]
        return builder.uitofp(builder.and_(copies, constant(_I32, masks)), self._floats)

    def _widen_fp8(self, builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
        """Through fp16 where the exponent fits, as its subnormals convert at full speed."""
        through_fp16 = self._format.exponent_bits < 5
        word, wide = (_I16, F16) if through_fp16 else (_I32, F32)
        shift, mask, factor = self._format.fp8_widening(*((5, 10) if through_fp16 else (8, 23)))
        shifted = builder.shl(builder.sext(codes, ir.VectorType(word, self._lanes)), self._each(word, shift))
        values = builder.bitcast(builder.and_(shifted, self._each(word, mask)), ir.VectorType(wide, self._lanes))
        if through_fp16:
            return builder.fpext(values, self._floats)
        return builder.fmul(values, self._each(F32, factor))  # at once, or weighted sums would underflow

    def _each(self, item: ir.Type, value: float) -> ir.Constant:
        return constant(item, [value] * self._lanes)


def store(builder: ir.IRBuilder, output_dtype: str, values: ir.Value, output: ir.Value, column: int) -> None:
    if output_dtype == "fp16":
        values = builder.fptrunc(values, ir.VectorType(F16, values.type.count))
    elif output_dtype == "bf16":
        values = _to_bf16(builder, values)
    builder.store(values, pointer_to(builder, values.type, output, column * OUTPUT_BYTES[output_dtype]), align=1)


def _to_bf16(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Rounds to the nearest, ties to even, in integers: few processors have an instruction for it."""
    lanes = values.type.count

    def each(value: int) -> ir.Constant:
        return constant(_I32, [value] * lanes)

    bits = builder.bitcast(values, ir.VectorType(_I32, lanes))
    odd = builder.and_(builder.lshr(bits, each(16)), each(1))
    rounded = builder.lshr(builder.add(builder.add(bits, each(0x7FFF)), odd), each(16))
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.trunc(builder.select(is_nan, each(_BF16_NAN), rounded), ir.VectorType(_I16, lanes))
