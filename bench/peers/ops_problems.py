"""Small, varied problems in KernelBench's format, for ops.py."""

from pathlib import Path

_FILE = """import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList([{layers}])

    def forward(self, x, y=None):
        f = self.layers
        return {result}


batch_size, width = 16, 32
side = width // 2


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return [width]
"""
ROWS, SQUARE = "torch.rand(batch_size, width)", "torch.rand(width, width)"
IMAGE, SEQUENCE = "torch.rand(4, width, side, side)", "torch.rand(4, side, width)"
LINEAR, CONVOLUTION = "nn.Linear(width, width)", "nn.Conv2d(width, width, 3, padding=1)"

# Layers, result and inputs
PROBLEMS = {
    "matmul": ("", "x @ y", f"{ROWS}, {SQUARE}"),
    "triangular_matmul": ("", "torch.triu(x @ y)", f"torch.triu({SQUARE}), torch.triu({SQUARE})"),
    "scalar_product": ("", "x * y", f"{ROWS}, 3.14"),
    "wide_softmax": ("", "torch.softmax(x, dim=1)", "torch.rand(2, 200_000)"),
    "log_softmax": ("", "torch.log_softmax(x, dim=1)", ROWS),
    "gelu": ("", "0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))", ROWS),
    "total": ("", "x.sum()", "torch.randn(300_000)"),
    "cumsum": ("", "torch.cumsum(x, dim=1)", "torch.randn(4, 4096)"),
    "argmax": (LINEAR, "f[0](x).argmax(dim=1)", ROWS),
    "top_k": ("", "torch.topk(x, 4, dim=1)", ROWS),
    "frobenius_norm": ("", "x / torch.norm(x, p='fro')", IMAGE),
    "hinge_loss": ("", "torch.clamp(1 - x * y, min=0).mean()", f"{ROWS}, torch.randint(2, (width,)) * 2.0 - 1"),
    "cross_entropy": ("", "F.cross_entropy(x, y)", f"{ROWS}, torch.randint(width, (batch_size,))"),
    "kl_divergence": ("", "F.kl_div(x.log(), y, reduction='batchmean')", f"{ROWS}.softmax(-1), {ROWS}.softmax(-1)"),
    "embedding": ("nn.Embedding(100, width)", "f[0](x).mean(dim=1)", "torch.randint(100, (batch_size, 8))"),
    "max_pool": ("nn.MaxPool2d(3, 2)", "f[0](x)", IMAGE),
    "batch_norm": ("nn.BatchNorm2d(width)", "f[0](x)", IMAGE),
    "group_norm": ("nn.GroupNorm(4, width)", "F.silu(f[0](x))", IMAGE),
    "instance_norm": ("nn.InstanceNorm2d(width)", "f[0](x)", IMAGE),
    "conv_batch_norm_relu": (f"{CONVOLUTION}, nn.BatchNorm2d(width)", "F.relu(f[1](f[0](x)), inplace=True)", IMAGE),
    "transposed_conv": ("nn.ConvTranspose2d(width, 8, 3, stride=2)", "torch.tanh(f[0](x)).amin(dim=1)", IMAGE),
    "depthwise_conv": ("nn.Conv2d(width, width, 3, groups=width)", "F.hardswish(f[0](x))", IMAGE),
    "in_place_input": ("nn.LeakyReLU(inplace=True)", "f[0](x) * 2", "torch.randn(batch_size, width)"),
    "linear_dropout": (f"{LINEAR}, nn.Dropout(0.2)", "f[1](f[0](x))", ROWS),
    "dropout_softmax": (f"{LINEAR}, nn.Dropout(0.5)", "f[1](f[0](x)).softmax(dim=1)", ROWS),
    "logsumexp": (LINEAR, "torch.logsumexp(torch.sigmoid(f[0](x)), dim=1)", ROWS),
    "constant": (LINEAR, "f[0](x).amax(dim=1, keepdim=True).softmax(dim=1)", ROWS),
    "residual_mlp": (f"{LINEAR}, {LINEAR}, nn.LayerNorm(width)", "f[2](x + f[1](F.relu(f[0](x))))", SEQUENCE),
    "attention": ("nn.MultiheadAttention(width, 4, batch_first=True)", "f[0](x, x, x)", SEQUENCE),
    "lstm": ("nn.LSTM(width, width, batch_first=True)", "f[0](x)", SEQUENCE),
}


def write_problem(folder: Path, name: str) -> Path:
    layers, result, inputs = PROBLEMS[name]
    path = folder / f"{name}.py"
    path.write_text(_FILE.format(layers=layers, result=result, inputs=inputs))
    return path
