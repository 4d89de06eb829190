"""The most that a device does, measured here and now rather than read from a data sheet."""

import functools
import math
import time
from collections.abc import Callable

import numpy as np
import torch

from kbench.timing.device import Device

_GPU_COPY_BYTES = 1 << 30
_TRIAL_S = 0.04
_LEAST_TRIALS = 4
_GPU_MATRIX_SIDE = 8192
_CPU_MATRIX_SIDE = 512


def peak_bandwidth_gb_s(device: Device, filled: torch.Tensor | None = None) -> float:
    """On a GPU a large copy, reads and writes counted. On the CPU a read by torch's current threads.

    To save memory, the CPU reads the `filled` bytes instead of a buffer of its own, if there are enough.
    """
    if device.is_asynchronous:
        size_bytes = min(_GPU_COPY_BYTES, device.free_memory_bytes() // 3)
        source = torch.randint(256, (size_bytes,), dtype=torch.uint8, device=device.torch_device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        return 2 * size_bytes / _best_time_s(copy, device) / 1e9
    if filled is None or len(filled) < device.flush_bytes:
        filled = torch.from_numpy(np.ones(device.flush_bytes, np.uint8))  # NumPy asks for huge pages
    values = filled[: min(len(filled), 2 * device.flush_bytes) // 8 * 8].view(torch.int64)
    return values.nbytes / _best_time_s(values.sum, device) / 1e9


def peak_gflop_s(device: Device, dtype: torch.dtype) -> tuple[float, float]:
    """For matrix products, and for convolutions.

    On a GPU they differ, since by default only convolutions may use TF32. On the CPU the units are the same, and
    the better figure stands for both.
    """
    side = _GPU_MATRIX_SIDE if device.is_asynchronous else _CPU_MATRIX_SIDE
    generator = torch.Generator(device.torch_device).manual_seed(0)
    draw = functools.partial(torch.randn, dtype=dtype, device=device.torch_device, generator=generator)
    matrix = draw(side, side)
    product_s = _best_time_s(functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix)), device)
    channels = side // 4
    image, window = draw(1, 64, 64, channels).permute(0, 3, 1, 2), draw(channels, 2, 2, channels).permute(0, 3, 1, 2)
    convolution_s = _best_time_s(functools.partial(torch.conv2d, image, window), device)
    peaks = 2 * side**3 / product_s / 1e9, 2 * 63 * 63 * 4 * channels**2 / convolution_s / 1e9
    return peaks if device.is_asynchronous else (max(peaks), max(peaks))


def _best_time_s(work: Callable[[], object], device: Device) -> float:
    best_s, trials = math.inf, 0
    deadline_s = time.perf_counter() + _TRIAL_S
    while trials < _LEAST_TRIALS or time.perf_counter() < deadline_s:
        device.synchronize()
        start_s = time.perf_counter()
        work()
        device.synchronize()
        best_s, trials = min(best_s, time.perf_counter() - start_s), trials + 1
    return best_s
