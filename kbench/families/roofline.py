"""Rates a problem's times against the least that the device's peaks allow."""

import functools

import torch

from kbench.families.problem import Problem
from kbench.results.result import Notice, Result
from kbench.timing.devices.choose import open_device
from kbench.timing.devices.device import Device
from kbench.timing.settings import Settings
from kbench.units import time_text

_BELIEVABLE_OVER_PEAK = 3  # peaks are measured, and a better algorithm or a cache can beat them somewhat
_RATED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Roofline:
    def __init__(self, problem: Problem, settings: Settings, dtype: torch.dtype | None, rotation_bytes: int) -> None:
        self._problem, self._settings, self._dtype, self._rotation_bytes = problem, settings, dtype, rotation_bytes

    def rate(self, result: Result, reference: Result | None) -> str | None:
        """Adds the share of the roofline, where one is known. Returns an objection if the time cannot be true."""
        if not (time_us := result.kernel_time_us or result.wall_time_us) or not result.environment:
            return None
        device = open_device("cpu" if result.environment.device_type == "cpu" else self._settings.device)
        floor_us = self._floor_us(device)
        if floor_us > time_us:  # other tenants may have held the peaks down
            _peak_bandwidth_gb_s.cache_clear()
            _peak_gflop_s.cache_clear()
            floor_us = min(floor_us, self._floor_us(device))
        if floor_us <= time_us:
            if floor_us and result.kernel_time_us:
                result.metrics["roofline_pct"] = 100 * floor_us / time_us
            return None
        times = f"{time_text(time_us)} is less than the {time_text(floor_us)} that the device needs at its peak"
        reference_keeps_to_it = reference and (reference.time_us or 0) >= floor_us
        if reference_keeps_to_it and floor_us > _BELIEVABLE_OVER_PEAK * time_us:
            return f"its time is not believed: {times}; if it truly needs less work, lower the problem's bytes or flops"
        result.warnings.append(Notice("above_peak", f"{times}; a cache serves it, or bytes or flops are too high"))
        return None

    def _floor_us(self, device: Device) -> float:
        """0 where a cache may serve a call that is bound by memory: a cache has no known roof."""
        problem, threads = self._problem, torch.get_num_threads()
        name = str(device.torch_device)
        compute_us = memory_us = 0.0
        if problem.flops and self._dtype in _RATED_DTYPES:
            compute_us = problem.flops / _peak_gflop_s(name, threads, self._dtype)[problem.is_convolution] / 1e3
        reads_memory = self._reads_memory(device)
        if problem.bytes and (reads_memory or compute_us):
            memory_us = problem.bytes / _peak_bandwidth_gb_s(name, threads) / 1e3
        if compute_us >= memory_us:
            return compute_us
        return memory_us if reads_memory else 0.0

    def _reads_memory(self, device: Device) -> bool:
        settings = self._settings
        if settings.cache == "cold" and device.is_emptied_by(settings.flush_bytes or device.flush_bytes):
            return True
        return max(self._rotation_bytes, self._problem.bytes or 0) >= 2 * (device.cache_bytes or device.flush_bytes)


@functools.cache
def _peak_bandwidth_gb_s(device_name: str, threads: int) -> float:
    return open_device(device_name).peak_bandwidth_gb_s()


@functools.cache
def _peak_gflop_s(device_name: str, threads: int, dtype: torch.dtype) -> tuple[float, float]:
    return open_device(device_name).peak_gflop_s(dtype)
