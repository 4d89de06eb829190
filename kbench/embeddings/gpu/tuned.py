"""The Triton kernel, with a tiling chosen on first use."""

import dataclasses
import os
from typing import NamedTuple

import torch

from kbench.embeddings.gpu import remembered
from kbench.embeddings.gpu.launch import GpuKernel, is_capturing
from kbench.embeddings.gpu.tiling import Tiling, tilings_for
from kbench.embeddings.gpu.tuner import reads_memory, tune
from kbench.embeddings.requests import Request, find_fault
from kbench.timing.devices.choose import open_device
from kbench.timing.tuning import is_tuning_held_off, note_tiling
from kbench.torch_private import is_profiler_running


class TilingChoice(NamedTuple):
    tiling: Tiling
    description: str

    @classmethod
    def of(cls, tiling: Tiling, is_tuned: bool) -> "TilingChoice":
        return cls(tiling, f"{tiling} ({'tuned' if is_tuned else 'untuned'})")


class TunedKernel:
    """From contiguous indices, offsets and float32 weights to the output and a status."""

    def __init__(self, kernel: GpuKernel) -> None:
        self._kernel = kernel
        self._device = open_device(kernel.tables.device)
        # By the class of the batch size alone, so that ragged batches of one size all run the same code.
        self._choices: dict[int, TilingChoice] = {}

    def __call__(self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, int]:
        request = Request(indices, offsets, weights if self._kernel.is_weighted else None)
        choice = self._choices.get(_size_class(self._kernel.batch_size(offsets))) or self._choose(request)
        note_tiling(choice.description)
        return self._kernel.look_up(choice.tiling, request)

    def _choose(self, request: Request) -> TilingChoice:
        kernel, device = self._kernel, self._device
        size = kernel.size_of(request)
        # Every request of a class has to get the same list, or the remembered tiling might not be on it.
        size = dataclasses.replace(size, batch_size=_size_class(size.batch_size), bag_rows=_size_class(size.bag_rows))
        tilings = tilings_for(size, device.resident_threads)
        if not request.indices.numel():
            return TilingChoice.of(tilings[0], is_tuned=False)  # it says nothing about the requests to come

        tuned = None
        if os.environ.get("KBENCH_TUNE") != "0":
            types = request.indices.dtype, request.offsets.dtype, kernel.lookup
            path = remembered.path_for(
                (device.name, kernel.config(tilings[0]), size, types, reads_memory(kernel, device))
            )
            tuned = remembered.recall(path, tilings)
            if not tuned and _may_tune(request):
                if find_fault(request, [kernel.tables.index_limits[table] for table in kernel.feature_tables]):
                    return TilingChoice.of(tilings[0], is_tuned=False)  # it has no right answer to check against
                with remembered.sole_tuner(path):
                    tuned = remembered.recall(path, tilings) or tune(kernel, request, tilings, device)
                    remembered.remember(path, tuned)
        self._choices[size.batch_size] = TilingChoice.of(tuned or tilings[0], is_tuned=bool(tuned))
        return self._choices[size.batch_size]


def _may_tune(request: Request) -> bool:
    return not (is_tuning_held_off() or is_capturing(request.indices) or is_profiler_running())


def _size_class(size: float) -> int:
    """The power of two at or below `size`."""
    return 1 << max(0, int(size).bit_length() - 1)
