"""Picks the device to measure on."""

import functools

import torch

from kbench.errors import BadInputError
from kbench.timing.devices.cpu import Cpu
from kbench.timing.devices.device import Device
from kbench.timing.devices.graphs import check_supports_graphs
from kbench.timing.settings import Settings

TIMED_KINDS = ("cpu", "cuda")


def device_for(settings: Settings) -> Device:
    """The device that `settings` ask for, if it can honour them. Call it before building anything large."""
    device = open_device(settings.device)
    if settings.cuda_graph:
        check_supports_graphs(device, settings)
    return device


def open_device(name: str | torch.device | None = None) -> Device:
    """The device called `name`; by default the GPU if there is one, and otherwise the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return Cpu()
    if device.type != "cuda":
        raise BadInputError(f"device {str(name)!r} is not one that kbench times: use cpu, cuda or cuda:N")
    if (device.index or 0) >= torch.cuda.device_count():
        raise BadInputError(f"device {name}: torch {torch.__version__} finds {torch.cuda.device_count()} GPUs here")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Device:
    from kbench.timing.devices.cuda import Cuda

    return Cuda(index)
