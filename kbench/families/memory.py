"""Refuses a problem that would not fit, before the system ends the process for it."""

from kbench.errors import BadInputError
from kbench.timing.devices.device import Device
from kbench.units import bytes_text

_COPIES = 3  # the candidate's inputs, the reference's, and at least as much again for outputs


def check_fits(size_bytes: float, device: Device, held_bytes: int = 0) -> None:
    _check_room(size_bytes, _COPIES * size_bytes, device, held_bytes)


def check_outputs_fit(input_bytes: int, output_bytes: int, device: Device) -> None:
    """While the inputs, a copy of them and the outputs are held. A check holds the outputs three times."""
    held_bytes = 2 * input_bytes + output_bytes
    _check_room(input_bytes + output_bytes, held_bytes + 2 * output_bytes, device, held_bytes)


def _check_room(size_bytes: float, needed_bytes: float, device: Device, held_bytes: int) -> None:
    free_bytes = device.free_memory_bytes() + held_bytes
    if needed_bytes > free_bytes:
        raise BadInputError(
            f"tensors of {bytes_text(size_bytes)} need about {bytes_text(needed_bytes)} to run and check, and "
            f"{bytes_text(free_bytes)} is free on {device.torch_device}: choose smaller sizes, as with --set"
        )
