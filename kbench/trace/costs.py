"""An operator's FLOPs and the bytes that it must move, worked out from its recorded shapes."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kbench.trace import moved_bytes
from kbench.trace.operands import FLOAT_TYPES, Operands

# These only forward to one operator that has a rule.
FORWARDING = {"aten::matmul", *(f"aten::{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3))}
JOINING = ("aten::cat", "aten::stack")


@dataclass(frozen=True)
class Cost:
    flops: int  # of matrix products only; zero where memory is the limit
    bytes: int  # each input read once, and the output written once
    dtype: str
    is_convolution: bool = False


Rule = Callable[[Operands], tuple[int, int]]  # to FLOPs, and the number of values in the output


def cost_of(name: str, args: dict[str, Any], kernels: Collection[str] = ()) -> Cost | None:
    """`args` are those of the operator's event in a capture with shapes, and `kernels` the names of its GPU work."""
    stem = name.removeprefix("aten::").removesuffix("_")
    try:
        operands = Operands.of(name, args)
        if stem in _RULES:
            return _cost_by(_RULES[stem], stem, operands)
        size_bytes, item = (
            moved_bytes.joined_bytes(operands, kernels) if name in JOINING else moved_bytes.RULES[stem](operands)
        )
    except (ArithmeticError, LookupError, TypeError, ValueError):  # no rule, or an overload that it does not describe
        return None
    return Cost(0, size_bytes, item.name) if size_bytes else None


def _cost_by(rule: Rule, name: str, operands: Operands) -> Cost:
    item = FLOAT_TYPES[operands.kinds[0]]
    flops, outputs = rule(operands)
    # What follows a product's operands may be the output, passed as `out`.
    count = {"mm": 2, "bmm": 2, "addmm": 3, "baddbmm": 3}.get(name)
    inputs = [place for place, kind in enumerate(operands.kinds[:count]) if kind in FLOAT_TYPES]
    size_bytes = operands.read_bytes(*inputs) + outputs * item.bytes
    return Cost(flops, size_bytes, item.name, rule in (_convolution, _convolution_backward))


def _product(first: int) -> Rule:
    def rule(operands: Operands) -> tuple[int, int]:
        left, right = operands.shapes[first : first + 2]
        outputs = math.prod(left[:-1]) * right[-1]
        return 2 * outputs * left[-1], outputs

    return rule


def _linear(operands: Operands) -> tuple[int, int]:
    features, (width_out, width_in) = operands.shapes[:2]
    outputs = math.prod(features[:-1]) * width_out
    return 2 * outputs * width_in, outputs


def _window_count(sizes: Sequence[int], *settings: Sequence[int]) -> int:
    """How many positions a sliding window takes, given its size, stride, padding and dilation."""
    window, stride, padding, dilation = (np.array(setting) for setting in settings)
    return int(np.prod((np.array(sizes) + 2 * padding - dilation * (window - 1) - 1) // stride + 1))


def _convolution(operands: Operands) -> tuple[int, int]:
    (batch, _, *sizes), (channels, group_channels, *window) = operands.shapes[:2]
    if operands.value(6):
        return _transposed_convolution(operands)
    outputs = batch * channels * _window_count(sizes, window, *map(operands.value, (3, 4, 5)))
    return 2 * outputs * group_channels * math.prod(window), outputs


def _transposed_convolution(operands: Operands) -> tuple[int, int]:
    """Each input value is spread over a window, in each output channel of its group."""
    features, weight = operands.shapes[:2]
    (batch, _, *sizes), (_, group_channels, *window) = features, weight
    stride, padding, dilation, output_padding = (np.array(operands.value(place)) for place in (3, 4, 5, 7))
    output_sizes = (np.array(sizes) - 1) * stride - 2 * padding + dilation * (np.array(window) - 1) + output_padding + 1
    outputs = batch * group_channels * operands.value(8) * int(np.prod(output_sizes))
    return 2 * math.prod(features) * math.prod(weight[1:]), outputs


def _convolution_backward(operands: Operands) -> tuple[int, int]:
    gradient, features, weight = operands.shapes[:3]
    windows = math.prod(features if operands.value(7) else gradient)  # a transposed one has a window for each input
    computed = [shape for shape, is_wanted in zip((features, weight), operands.value(10), strict=False) if is_wanted]
    return len(computed) * 2 * windows * math.prod(weight[1:]), sum(map(math.prod, computed))


def _max_pool(operands: Operands) -> tuple[int, int]:
    window, stride, padding, dilation, rounds_up = map(operands.value, range(1, 6))
    if rounds_up:
        raise ValueError("ceil_mode")
    shape = operands.shapes[0]
    return 0, math.prod(shape[:-2]) * _window_count(shape[-2:], window, stride or window, padding, dilation)


def _attention(causal_at: int, is_backward: bool = False) -> Rule:
    """A mask saves no work, since a kernel applies it to scores that it has computed. `is_causal` does."""

    def rule(operands: Operands) -> tuple[int, int]:
        query, key, value = operands.shapes[is_backward : is_backward + 3]
        (*heads, queries, width), keys, value_width = query, key[-2], value[-1]
        seen = min(queries, keys)
        pairs = seen * (seen + 1) // 2 + (queries - seen) * keys if operands.value(causal_at) else queries * keys
        if is_backward:  # it computes the scores again, and then four gradients
            return 2 * math.prod(heads) * pairs * (3 * width + 2 * value_width), sum(
                map(math.prod, (query, key, value))
            )
        return 2 * math.prod(heads) * pairs * (width + value_width), math.prod(heads) * queries * value_width

    return rule


def _like_input(operands: Operands) -> tuple[int, int]:
    return 0, math.prod(operands.shapes[0])


_GRADIENTS_LIKE_INPUT = (
    *(f"{name}_backward" for name in ("threshold", "gelu", "silu", "sigmoid", "tanh")),
    *(
        "_softmax_backward_data",
        "_log_softmax_backward_data",
        "native_layer_norm_backward",
        "native_batch_norm_backward",
    ),
)
# The place of `is_causal`. Compiled code and the backward pass call the kernels' own operators.
CAUSAL_ARGUMENT = {
    "scaled_dot_product_attention": 5,
    "_scaled_dot_product_flash_attention_for_cpu": 4,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 7,
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
    "_scaled_dot_product_cudnn_attention": 6,
    "_scaled_dot_product_cudnn_attention_backward": 14,
}
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm"), _product(1)),
    "linear": _linear,
    "convolution": _convolution,
    "max_pool2d": _max_pool,
    "convolution_backward": _convolution_backward,
    **{name: _attention(place, name.endswith("_backward")) for name, place in CAUSAL_ARGUMENT.items()},
    **dict.fromkeys(_GRADIENTS_LIKE_INPUT, _like_input),
    **dict.fromkeys(("layer_norm", "batch_norm", "group_norm", "rms_norm"), _like_input),
    "cudnn_batch_norm_backward": _like_input,
}
