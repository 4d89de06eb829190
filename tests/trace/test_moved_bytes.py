"""Each formula against the sizes of the tensors that torch really read and returned."""

import json

import pytest
import torch
import torch.nn.functional as F

from kbench.torch_private import tensors_in
from kbench.trace.costs import cost_of
from kbench.trace.operators import operator_groups
from kbench.trace.process import read_processes

aten = torch.ops.aten
X, Y, ROW, IMAGE = torch.rand(6, 8), torch.rand(6, 8), torch.rand(8), torch.rand(2, 3, 8, 8)
HALF, MASK, INDEX, ONE = X.bfloat16(), X > 0.5, torch.tensor([1, 5, 2, 0]), torch.ones(())
CLASSES, FP16, FP8, LONGS = torch.arange(6), X.half(), X.to(torch.float8_e4m3fn), X.long()
POOLED, PLACES = F.max_pool2d(IMAGE, 2, return_indices=True)
SCRATCH, BROADCAST, FOUR_ROWS, MANY = X.clone(), ROW.expand(6, 8), X[:4], INDEX.repeat(5)

# A call, and the tensors that it must read.
CALLS = {
    "sqrt": (X.sqrt, [X]),
    "leaky relu": (lambda: F.leaky_relu(X), [X]),
    "softmax": (lambda: HALF.softmax(1), [HALF]),
    "softmax in another type": (lambda: HALF.softmax(1, torch.float32), [HALF]),
    "softmax backward": (lambda: aten._softmax_backward_data(X, Y, 1, torch.float32), [X, Y]),
    "cumsum": (lambda: LONGS.cumsum(0, dtype=torch.float32), [LONGS]),
    "times a number": (lambda: HALF * 2.0, [HALF]),
    "times a mask": (lambda: MASK * HALF, [MASK, HALF]),
    "two 16-bit types": (lambda: FP16 + HALF, [FP16, HALF]),
    "broadcast": (lambda: BROADCAST + X, [ROW, X]),
    "addcdiv": (lambda: SCRATCH.addcdiv_(X, Y, value=2), [SCRATCH, X, Y]),
    "lerp": (lambda: X.lerp(Y, 0.1), [X, Y]),
    "where": (lambda: torch.where(MASK, HALF, ROW), [MASK, HALF, ROW]),
    "clamp": (lambda: X.clamp(min=0), [X]),
    "comparison": (lambda: X > ROW, [X, ROW]),
    "masked_fill": (lambda: X.masked_fill(MASK, 0), [X, MASK]),
    "copy": (lambda: SCRATCH.copy_(FP8), [FP8]),
    "clone": (LONGS.clone, [LONGS]),
    "zeros_like": (lambda: torch.zeros_like(X, dtype=torch.float16), []),
    "pad": (lambda: F.pad(IMAGE, (0, 3, 1, 1)), [IMAGE]),
    "sum in another type": (lambda: HALF.sum(0, dtype=torch.float32), [HALF]),
    "amax": (lambda: IMAGE.amax((0, 2)), [IMAGE]),
    "argmax of the first dimension": (lambda: X.argmax(0), [X]),
    "argmax of all": (X.argmax, [X]),
    "max with indices": (lambda: X.max(-1), [X]),
    "max of all": (X.max, [X]),
    "max of two": (lambda: X.max(ROW), [X, ROW]),
    "any": (lambda: MASK.any(1), [MASK]),
    "all": (MASK.all, [MASK]),
    "adaptive pool": (lambda: F.adaptive_avg_pool2d(IMAGE, 2), [IMAGE]),
    "embedding": (lambda: F.embedding(INDEX, X), [INDEX, FOUR_ROWS]),
    "more indices than rows": (lambda: F.embedding(MANY, X), [MANY, X]),
    "index_select": (lambda: X.index_select(1, INDEX), [INDEX, X[:, :4]]),
    "embedding backward": (lambda: aten.embedding_backward(X, CLASSES, 50, -1, False, False), [X, CLASSES]),
    "mse": (lambda: aten.mse_loss(X, Y), [X, Y]),
    "mse backward": (lambda: aten.mse_loss_backward(ONE, X, Y, 1), [X, Y]),
    "bce": (lambda: F.binary_cross_entropy(X, Y, reduction="none"), [X, Y]),
    "bce backward": (lambda: aten.binary_cross_entropy_backward(ONE, X, Y), [X, Y]),
    "bce with logits": (lambda: F.binary_cross_entropy_with_logits(X, Y, ROW), [X, Y, ROW]),
    "cross entropy": (lambda: F.cross_entropy(X, CLASSES, reduction="none"), [X, CLASSES]),
    "nll backward": (lambda: aten.nll_loss_backward(ONE, X, CLASSES, None, 1, -100, ONE), [CLASSES]),
    "max pool backward": (
        lambda: aten.max_pool2d_with_indices_backward(POOLED, IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False, PLACES),
        [POOLED, PLACES],
    ),
}
UNKNOWABLE = {
    "the type in a list": lambda: torch.cat([X, Y]),
    "the values of a mask": lambda: SCRATCH.masked_fill_(MASK, 0),
    "the type of an integer's result": lambda: LONGS / 2,
    "a sparse gradient": lambda: aten.embedding_backward(X, CLASSES, 50, -1, False, True),
    "a sparse tensor": X.to_sparse().clone,
}


def cost_and_outputs(call, path):
    with torch.profiler.profile(record_shapes=True) as profiler:
        outputs = call()
    profiler.export_chrome_trace(str(path))
    operators = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "cpu_op"]
    outermost = max(operators, key=lambda event: event["dur"])
    return cost_of(outermost["name"], outermost["args"]), tensors_in(outputs)


@pytest.mark.parametrize("name", CALLS)
def test_bytes_are_those_read_and_returned(name, tmp_path):
    call, read = CALLS[name]
    cost, outputs = cost_and_outputs(call, tmp_path / "t.json")
    assert (cost.flops, cost.bytes) == (0, sum(tensor.nbytes for tensor in read + outputs))


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_no_bytes_where_the_trace_does_not_say_enough(name, tmp_path):
    assert cost_and_outputs(UNKNOWABLE[name], tmp_path / "t.json")[0] is None


def test_dimensions_that_were_not_recorded_are_not_taken_for_all():
    assert cost_of("aten::amax", {"Input Dims": [[4, 4], [], []], "Input type": ["float", "", "Scalar"]}) is None


@pytest.mark.parametrize(
    ("kernels", "item_bytes"),
    [
        (["at::native::CatArrayBatchedCopy_contig<at::native::(anonymous namespace)::OpaqueType<2u>, int, 4>"], 2),
        (["CatArrayBatchedCopy<float, unsigned int, 2, 128, 1>"], 4),
        (["CatArrayBatchedCopy<float, unsigned int>", "CatArrayBatchedCopy<long, unsigned int>"], None),
        (["CatArrayBatchedCopy<float, unsigned int>", "elementwise_kernel<128, 2>"], None),
    ],
)
def test_a_gpus_kernel_gives_the_type_of_a_concatenation(kernels, item_bytes):
    args = {"Input Dims": [[[2, 8], [3, 8]], []], "Input type": ["TensorList", "Scalar"]}
    cost = cost_of("aten::cat", args | {"Input Strides": [[[8, 1], [0, 1]], []]}, kernels)
    assert (cost and cost.bytes) == (item_bytes and item_bytes * (16 + 8 + 40))


def test_a_concatenation_in_a_public_trace(public_data):
    groups = operator_groups(read_processes(public_data / "traces/h100-qwen-warmup-spill.json.gz"))
    joined = next(group for group in groups if group.name == "aten::cat")
    assert cost_of(joined.name, joined.args, joined.kernels_us).bytes == 2 * 16 * 16 * 559 * 64 * 2
