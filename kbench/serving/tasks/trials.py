"""What a few calls at start-up show about a model that kbench knows nothing of."""

import contextlib

import torch

from kbench.errors import BadInputError
from kbench.models.model import Inputs, Model
from kbench.serving.agreement import outputs_agree
from kbench.serving.limits import MAX_BATCH_SIZE, MAX_OUTPUT_NUMBERS
from kbench.timing.devices.device import Device
from kbench.torch_private import map_tensors, tensors_in, write_count


def check_outputs_can_be_sent(model: Model, device: Device) -> None:
    """Refuse a model that reuses its output buffer: the next call runs while a reply is still being sent."""
    inputs = model.inputs(0, device.torch_device)
    outputs = _outputs(model, inputs)
    if not outputs:
        raise BadInputError("model: it must return a tensor, or tensors in tuples, lists or dicts")
    as_returned, writes = map_tensors(torch.clone, outputs), _write_counts(outputs)
    with contextlib.suppress(Exception):  # it need not take these values
        _outputs(model, map_tensors(_with_other_floats, inputs))
    if _write_counts(outputs) != writes or not outputs_agree(as_returned, outputs):
        raise BadInputError("model: each call overwrites the outputs of the one before; return a clone of them")


def most_rows(model: Model, device: Device) -> int:
    inputs = model.inputs(0, device.torch_device)
    numbers, rows = sum(tensor.numel() for tensor in _outputs(model, inputs)), len(inputs[0])
    return max(rows, min(MAX_BATCH_SIZE, rows * MAX_OUTPUT_NUMBERS // max(numbers, 1)))


def is_row_wise(model: Model, device: Device) -> bool:
    """Whether a row's outputs stay the same beside other rows. Only then may requests share a batch."""
    inputs = model.inputs(0, device.torch_device)
    if not inputs or not all(isinstance(tensor, torch.Tensor) and tensor.dim() for tensor in inputs):
        return False
    rows = len(inputs[0])
    if any(len(tensor) != rows for tensor in inputs):
        return False
    # Whole numbers may be rows of a table, so they stay among those given, or are 0 and 1.
    others = tuple(_with_other_floats(tensor) if tensor.is_floating_point() else tensor.flip(-1) for tensor in inputs)
    if all(map(torch.equal, inputs, others)):
        others = tuple((tensor == 0).to(tensor.dtype) for tensor in inputs)
    trials = inputs, others, map_tensors(_with_other_floats, others)  # an example of zeros hides a shared scale
    try:
        alone = [_outputs(model, given) for given in trials]
        together = _outputs(model, tuple(map(torch.cat, zip(*trials, strict=True))))
        if any(len(tensor) != len(trials) * rows for tensor in together):
            return False
    except Exception:  # it takes one batch size only, or not these values
        return False
    return outputs_agree(alone, list(zip(*(tensor.split(rows) for tensor in together), strict=True)))


def _outputs(model: Model, inputs: Inputs) -> list[torch.Tensor]:
    with torch.no_grad():
        return tensors_in(model.module(*map_tensors(torch.clone, inputs)))


def _with_other_floats(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor + 3 if tensor.is_floating_point() else tensor


def _write_counts(tensors: list[torch.Tensor]) -> list[int]:
    """Version counters. They show even a write of equal values, but none by a CUDA graph or a custom kernel."""
    return [write_count(tensor) for tensor in tensors]
