"""Launches the Triton kernel."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton

from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.gpu.config import RowLayout, configure, row_layouts, row_words
from kbench.embeddings.gpu.kernel import embedding_bags
from kbench.embeddings.gpu.tiling import LookupSize, Tiling
from kbench.embeddings.plan import feature_records
from kbench.embeddings.requests import Request
from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables

_MOST_REGISTERS = 128


def compiler_options(tiling: Tiling) -> dict[str, Any]:
    """For the current GPU."""
    if triton.knobs.runtime.interpret:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    # Triton 3.10 no longer forms multiply-adds by default.
    options = {"num_warps": tiling.threads // target.warp_size, "enable_fp_fusion": True}
    if target.backend == "cuda":
        # Given no limit, ptxas saves registers by holding back some of a step's loads.
        options["maxnreg"] = _MOST_REGISTERS
    return options


class GpuKernel:
    """From contiguous indices, offsets and float32 weights to the output and a status, with any tiling."""

    def __init__(self, tables: Tables, feature_tables: Sequence[int], lookup: Lookup, is_weighted: bool) -> None:
        self.tables, self.feature_tables, self.lookup, self.is_weighted = tables, feature_tables, lookup, is_weighted
        self._features = [tables.specs[table] for table in feature_tables]
        self._layouts = row_layouts(self._features, lookup)
        is_remapped = any(remapping is not None for remapping in tables.remappings)
        self.config = functools.cache(functools.partial(configure, self._features, lookup, is_weighted, is_remapped))
        self._options = functools.cache(compiler_options)
        routines = {
            table: self._layouts.index(RowLayout.of(tables.specs[table].format, lookup)) for table in feature_tables
        }
        records = feature_records(tables, feature_tables, lookup, routines)
        self._device = tables.device
        self._buffers = (
            torch.from_numpy(records.view(np.int64)).to(self._device),
            tables.buffer.view(torch.int32),
            tables.remapping_buffer,
        )
        self._output_dtype = getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype])
        # One a thread, kept so that no call has to clear one. Launches that must not wait write to an unread one.
        self._statuses: dict[int, torch.Tensor] = defaultdict(self._new_status)
        self._unread_status = self._new_status()

    def _new_status(self) -> torch.Tensor:
        with torch.inference_mode(False):  # it outlives the caller's mode
            return torch.zeros(1, dtype=torch.int32, device=self._device)

    def batch_size(self, offsets: torch.Tensor) -> int:
        return (offsets.numel() - 1) // len(self._features)

    def size_of(self, request: Request) -> LookupSize:
        return LookupSize(
            row_words=row_words(self._features, self.lookup),
            has_headers=any(layout.header_words for layout in self._layouts),
            is_pooled=self.lookup.is_pooled,
            batch_size=self.batch_size(request.offsets),
            bag_rows=request.indices.numel() / max(1, request.offsets.numel() - 1),
        )

    def arguments(self, tiling: Tiling, request: Request, status: torch.Tensor | None = None) -> dict[str, Any]:
        config = self.config(tiling)
        indices, offsets, weights = request
        batch_size = self.batch_size(offsets)
        output_rows = batch_size if config.is_pooled else indices.numel()
        values = (
            *self._buffers,
            *(indices, offsets, indices if weights is None else weights),  # an unweighted kernel reads no weights
            torch.empty(output_rows, config.output_columns, dtype=self._output_dtype, device=self._device),
            self._unread_status if status is None else status,
            *(batch_size, indices.numel(), config),
        )
        return dict(zip(embedding_bags.arg_names, values, strict=True))

    def launch(self, tiling: Tiling, request: Request, status: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the output without waiting for it."""
        arguments = self.arguments(tiling, request, status)
        config, output = arguments["CONFIG"], arguments["output"]
        programs = config.features * math.ceil(arguments["batch_size"] / config.bags) * config.chunks
        with torch.cuda.device_of(output):  # Triton launches on the current device
            if programs:
                embedding_bags[(programs,)](**arguments, **self._options(tiling))
        return output

    def look_up(self, tiling: Tiling, request: Request) -> tuple[torch.Tensor, int]:
        # Reading the status waits for the kernel, which a graph's capture forbids.
        if not self.config(tiling).reports_faults or is_capturing(request.indices):
            return self.launch(tiling, request), 0
        status = self._statuses[threading.get_ident()]
        output = self.launch(tiling, request, status)
        if faults := int(status):
            status.zero_()
        return output, faults


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
