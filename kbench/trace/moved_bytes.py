"""The bytes of operators that memory limits: what each must read once, and its output written once."""

import math
import re
from collections.abc import Callable, Collection

import numpy as np

from kbench.trace.operands import FLOAT_TYPES, ITEM_TYPES, ItemType, Operands, values_read

Moved = tuple[int, ItemType]  # the bytes, and the type that the operator works in
Rule = Callable[[Operands], Moved]

_FLOAT32, _INT64, _BOOL = (ITEM_TYPES[kind] for kind in ("float", "long", "bool"))
_FLOAT_OF_NUMBER = {5: "c10::Half", 6: "float", 7: "double", 15: "c10::BFloat16"}  # torch's ScalarType
_NO_REDUCTION = 0  # of a loss
_JOINING_KERNEL = re.compile(r"CatArrayBatchedCopy\w*<(?:[^,]*OpaqueType<(\d+)u?>|([^,]+)) ?,")


def joined_bytes(operands: Operands, kernels: Collection[str]) -> Moved:
    """Of `cat` or `stack`. A list's type is not recorded, but the name of the GPU's kernel has it, or its size."""
    [item] = {_joined_type(kernel) for kernel in kernels}
    shapes = operands.shapes[0]
    read = sum(map(values_read, shapes, operands.strides[0] or [None] * len(shapes)))
    return (read + sum(map(math.prod, shapes))) * item.bytes, item


def _joined_type(kernel: str) -> ItemType:
    [(size, kind)] = _JOINING_KERNEL.findall(kernel)
    return ItemType(f"{size}-byte", int(size)) if size else ITEM_TYPES[kind]


def _float_type(operands: Operands, dtype_at: int | None = None) -> ItemType:
    """The one that is asked for, or else the first tensor's. An integer's result may be of any type."""
    if dtype_at is not None and operands.is_given(dtype_at):
        return FLOAT_TYPES[_FLOAT_OF_NUMBER[operands.value(dtype_at)]]
    return FLOAT_TYPES[operands.kinds[0]]


def _unary(dtype_at: int | None = None) -> Rule:
    def rule(operands: Operands) -> Moved:
        item = _float_type(operands, dtype_at)
        return operands.read_bytes(0) + operands.count(0) * item.bytes, item

    return rule


def _clone(operands: Operands) -> Moved:
    return operands.read_bytes(0) + operands.size_bytes(0), operands.item_type(0)


def _pointwise(input_count: int, output: ItemType | None = None) -> Rule:
    def rule(operands: Operands) -> Moved:
        places = range(input_count)
        item = _float_type(operands) if operands.is_in_place else _promoted(operands, places)
        written = item if operands.is_in_place else output or item
        outputs = math.prod(np.broadcast_shapes(*(operands.shapes[place] for place in places)))
        return operands.read_bytes(*places) + outputs * written.bytes, item

    return rule


def _promoted(operands: Operands, places: range) -> ItemType:
    """The widest float type. A tensor with no dimensions counts only if all are so."""
    if any("complex" in operands.kinds[place] for place in places):
        raise ValueError("complex")
    tensors = [place for place in places if operands.shapes[place]] or places[:1]
    floats = {FLOAT_TYPES[kind] for place in tensors if (kind := operands.kinds[place]) in FLOAT_TYPES}
    widest = max(floats, key=lambda item: item.bytes)
    return _FLOAT32 if len(floats) > 1 and widest.bytes < _FLOAT32.bytes else widest  # float16 with bfloat16


def _masked_fill(operands: Operands) -> Moved:
    if operands.is_in_place:
        raise ValueError("it writes only where the mask is set")
    return _pointwise(2)(operands)


def _copy(operands: Operands) -> Moved:
    return operands.read_bytes(1) + operands.size_bytes(0), operands.item_type(0)


def _fill(operands: Operands) -> Moved:
    return operands.size_bytes(0), operands.item_type(0)


def _filled_like(operands: Operands) -> Moved:
    item = _float_type(operands, dtype_at=1)
    return operands.count(0) * item.bytes, item


def _kept_values(operands: Operands, dims: int | list[int] | None) -> int:
    """With no `dims`, everything is reduced."""
    shape = operands.shapes[0]
    reduced = {dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape)))}
    return math.prod(size for dim, size in enumerate(shape) if dim not in reduced)


def _sum(operands: Operands) -> Moved:
    if len(operands.shapes) < 3:  # the overload that reduces everything
        outputs, item = 1, _float_type(operands, dtype_at=1)
    else:
        outputs, item = _kept_values(operands, operands.value(1)), _float_type(operands, dtype_at=3)
    return operands.read_bytes(0) + outputs * item.bytes, item


def _reduction(gives_values: bool, other_bytes: int = 0) -> Rule:
    """`other_bytes` are those of each index or truth value that it gives."""

    def rule(operands: Operands) -> Moved:
        # A list that was not recorded reads like None, in a trace that has no scalars.
        has_dims = operands.is_given(1) or (len(operands.kinds) > 1 and not operands.values)
        item, outputs = operands.item_type(0), _kept_values(operands, operands.value(1) if has_dims else None)
        return operands.read_bytes(0) + outputs * (gives_values * item.bytes + other_bytes), item

    return rule


def _extreme(operands: Operands) -> Moved:
    """`max` and `min` take a whole tensor, two tensors, or one dimension, for which they also give the indices."""
    if operands.is_given(1) and operands.kinds[1] != "Scalar":
        if not operands.shapes[1]:
            raise ValueError("the second tensor may be `out`")
        return _pointwise(2)(operands)
    return _reduction(True, _INT64.bytes * operands.is_given(1))(operands)


def _pad(operands: Operands) -> Moved:
    shape, widths, item = list(operands.shapes[0]), operands.value(1), operands.item_type(0)
    for place, width in enumerate(widths):  # a pair for each dimension, from the last one
        if width < 0:
            raise ValueError("it crops")
        shape[-1 - place // 2] += width
    return operands.read_bytes(0) + math.prod(shape) * item.bytes, item


def _looked_up(operands: Operands, dim: int, indices_at: int) -> Moved:
    """It reads a row for each index, up to the whole table."""
    rows, lookups = operands.shapes[0][dim], operands.count(indices_at)
    read_bytes = operands.read_bytes(0) * min(lookups, rows) // rows + operands.read_bytes(indices_at)
    return read_bytes + operands.size_bytes(0) // rows * lookups, operands.item_type(0)


def _embedding_backward(operands: Operands) -> Moved:
    if operands.is_given(5) and operands.kinds[5] == "Scalar" and operands.value(5):
        raise ValueError("a sparse gradient")
    item = operands.item_type(0)
    return operands.read_bytes(0, 1) + operands.value(2) * operands.shapes[0][-1] * item.bytes, item


def _loss(reduction_at: int) -> Rule:
    """Its tensors come before `reduction`. Unreduced, it gives a value for each of the target's."""

    def rule(operands: Operands) -> Moved:
        item = _float_type(operands)
        outputs = operands.count(1) if operands.value(reduction_at) == _NO_REDUCTION else 1
        return operands.read_bytes(*range(reduction_at)) + outputs * item.bytes, item

    return rule


def _cross_entropy(operands: Operands) -> Moved:
    if operands.kinds[1] in FLOAT_TYPES and operands.value(3) == _NO_REDUCTION:
        raise ValueError("the target has a value for each class")
    return _loss(3)(operands)


def _gradient(like_at: int, *read_at: int) -> Rule:
    return lambda operands: (operands.read_bytes(*read_at) + operands.size_bytes(like_at), operands.item_type(like_at))


def _adaptive_pool(operands: Operands) -> Moved:
    item, outputs = _float_type(operands), math.prod([*operands.shapes[0][:-2], *operands.value(1)])
    return operands.read_bytes(0) + outputs * item.bytes, item


_UNARY = (
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh", "softplus"),
    *("sigmoid", "tanh", "exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "erf", "neg", "abs"),
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY, _unary()),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum"), _unary(dtype_at=2)),
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "pow", "maximum", "minimum"), _pointwise(2)),
    **dict.fromkeys(("addcmul", "addcdiv", "lerp", "where", "clamp"), _pointwise(3)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _pointwise(2, _BOOL)),
    "masked_fill": _masked_fill,
    "clone": _clone,
    "copy": _copy,
    **dict.fromkeys(("fill", "zero"), _fill),
    **dict.fromkeys(("zeros_like", "ones_like"), _filled_like),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(("amax", "amin"), _reduction(True)),
    **dict.fromkeys(("argmax", "argmin"), _reduction(False, _INT64.bytes)),
    **dict.fromkeys(("all", "any"), _reduction(False, _BOOL.bytes)),
    **dict.fromkeys(("max", "min"), _extreme),
    "adaptive_avg_pool2d": _adaptive_pool,
    "embedding": lambda operands: _looked_up(operands, 0, indices_at=1),
    "index_select": lambda operands: _looked_up(operands, operands.value(1), indices_at=2),
    **dict.fromkeys(("embedding_backward", "embedding_dense_backward"), _embedding_backward),
    "mse_loss": _loss(2),
    "binary_cross_entropy": _loss(3),
    "binary_cross_entropy_with_logits": _loss(4),
    "cross_entropy_loss": _cross_entropy,
    "mse_loss_backward": _gradient(1, 0, 1, 2),
    "binary_cross_entropy_backward": _gradient(1, 0, 1, 2, 3),
    # These two take the forward pass's input for its shape alone.
    "nll_loss_backward": _gradient(1, 0, 2, 3),
    "max_pool2d_with_indices_backward": _gradient(1, 0, 7),
}
