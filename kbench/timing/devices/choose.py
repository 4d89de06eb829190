"""Picks the device to measure on."""

import pkgutil

import torch

from kbench.errors import BadInputError
from kbench.timing.devices.device import Device
from kbench.timing.devices.graphs import check_supports_graphs
from kbench.timing.settings import Settings

# By torch's name for a kind of device, the class that times it. Its module loads on first use.
DEVICE_CLASSES = {"cpu": "kbench.timing.devices.cpu:Cpu", "cuda": "kbench.timing.devices.cuda:Cuda"}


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
        torch_device = torch.device(name)
    except RuntimeError:
        torch_device = torch.device("meta")
    if torch_device.type not in DEVICE_CLASSES:
        raise BadInputError(
            f"device {str(name)!r} is not one that kbench times: use {', '.join(DEVICE_CLASSES)} or cuda:N"
        )
    return pkgutil.resolve_name(DEVICE_CLASSES[torch_device.type]).open(torch_device.index)
