"""Refuses a problem that would not fit, before the system ends the process for it."""

from kbench.errors import BadInputError
from kbench.timing.devices.device import Device
from kbench.units import bytes_text

_COPIES = 3  # the candidate's inputs, the reference's, and at least as much again for outputs


def check_fits(size_bytes: float, device: Device, held_bytes: int = 0) -> None:
    free_bytes = device.free_memory_bytes() + held_bytes
    if _COPIES * size_bytes > free_bytes:
        raise BadInputError(
            f"tensors of {bytes_text(size_bytes)} need about {bytes_text(_COPIES * size_bytes)} to run and check, and "
            f"{bytes_text(free_bytes)} is free on {device.torch_device}: choose smaller sizes, as with --set"
        )
