"""The 3 x 3 convolutions of ResNet's four stages."""

import torch

from kbench.families.problem import Problem
from kbench.ops.axes import ByDevice
from kbench.ops.benchmark import benchmark
from kbench.ops.built_in import DTYPES

_CHANNELS_BY_SIDE = 64 * 56  # each stage doubles the channels, and halves the image's side


def eager(image: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.conv2d(image, weight, padding=1)


@benchmark(batch=ByDevice(host=[1], accelerator=[64]), channels=[64, 128, 256, 512], dtype=DTYPES)
def conv2d(batch: int, channels: int, dtype: torch.dtype, device: torch.device) -> Problem:
    side = min(56, max(1, _CHANNELS_BY_SIDE // channels))
    shapes = (batch, channels, side, side), (channels, channels, 3, 3)
    image_size, weight_size = batch * channels * side**2, 9 * channels**2
    flops = 2 * batch * side**2 * weight_size
    return Problem(
        inputs=lambda: [torch.randn(shape, dtype=dtype, device=device) for shape in shapes],
        reference=eager,
        bytes=(2 * image_size + weight_size) * dtype.itemsize,
        flops=flops,
        backward_bytes=(3 * image_size + 2 * weight_size) * dtype.itemsize,
        backward_flops=2 * flops,
        is_convolution=True,
    )
