"""How a row of each type is stored. The layout is FBGEMM's."""

from dataclasses import dataclass

from kbench.errors import BadInputError

ROW_BITS = {"int2": 2, "int4": 4, "int8": 8, "fp8": 8, "fp16": 16, "fp32": 32}
OUTPUT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}
TORCH_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "uint8"}
SCALE_BIAS_BYTES = 4
CACHE_LINE_BYTES = 64
GPU_ROW_ALIGNMENT_BYTES = 16
DEFAULT_FP8_EXPONENT_BITS = 4
DEFAULT_FP8_EXPONENT_BIAS = 7


@dataclass(frozen=True)
class RowFormat:
    """An integer row is an fp16 scale, an fp16 bias, and then codes, lowest bits first: code * scale + bias.

    A float row is bare. An fp8 value is a sign, an exponent and a mantissa, with subnormals and with no
    infinity or NaN.
    """

    name: str
    exponent_bits: int = DEFAULT_FP8_EXPONENT_BITS
    exponent_bias: int = DEFAULT_FP8_EXPONENT_BIAS

    def __post_init__(self) -> None:
        if self.name not in ROW_BITS:
            raise BadInputError(f"row type {self.name!r} is none of {', '.join(ROW_BITS)}")
        if not 1 <= self.exponent_bits <= 7:
            raise BadInputError(f"fp8 has 1 to 7 exponent bits, not {self.exponent_bits}")
        if not 0 <= self.exponent_bias <= 127:
            raise BadInputError(f"an fp8 exponent bias is from 0 to 127, not {self.exponent_bias}")

    @property
    def bits(self) -> int:
        return ROW_BITS[self.name]

    @property
    def is_quantized(self) -> bool:
        return self.name.startswith("int")

    @property
    def header_bytes(self) -> int:
        return SCALE_BIAS_BYTES if self.is_quantized else 0

    @property
    def values_per_byte(self) -> int:
        return max(1, 8 // self.bits)

    @property
    def mantissa_bits(self) -> int:
        return 7 - self.exponent_bits

    def byte_of(self, column: int) -> int:
        """Where a column starts in the row. That of the column past the last is the row's size."""
        return self.header_bytes + column * self.bits // 8

    def fp8_widening(self, exponent_bits: int, mantissa_bits: int) -> tuple[int, int, float]:
        """A shift, a mask and a factor that turn a sign-extended fp8 byte into a wider IEEE float."""
        shift = mantissa_bits - self.mantissa_bits
        sign = 1 << (exponent_bits + mantissa_bits)
        wide_bias = (1 << (exponent_bits - 1)) - 1
        return shift, sign | 0x7F << shift, 2.0 ** (wide_bias - self.exponent_bias)
