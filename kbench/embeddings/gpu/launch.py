"""Launches the Triton kernel."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.gpu.config import THREADS, RowLayout, configure
from kbench.embeddings.gpu.kernel import embedding_bags
from kbench.embeddings.plan import feature_records
from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables

_WARPS = THREADS // (64 if torch.version.hip else 32)
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # multiply-adds, which Triton 3.10 no longer forms by default


class GpuKernel:
    """From contiguous indices, offsets and float32 weights to the output and a status."""

    def __init__(self, tables: Tables, feature_tables: Sequence[int], lookup: Lookup, is_weighted: bool) -> None:
        is_remapped = any(remapping is not None for remapping in tables.remappings)
        self.config = configure([tables.specs[table] for table in feature_tables], lookup, is_weighted, is_remapped)
        routines = {
            table: self.config.rows.index(RowLayout.of(tables.specs[table].format, lookup)) for table in feature_tables
        }
        records = feature_records(tables, feature_tables, lookup, routines)
        self._device = tables.device
        self._tables = (
            torch.from_numpy(records.view(np.int64)).to(self._device),
            tables.buffer.view(torch.int32),
            tables.remapping_buffer,
        )
        self._output_dtype = getattr(torch, TORCH_DTYPE_NAMES[lookup.output_dtype])
        # One a thread, kept so that no call has to clear one. Graph replays write to one that nobody reads.
        self._statuses: dict[int, torch.Tensor] = defaultdict(self._new_status)
        self._unread_status = self._new_status()

    def _new_status(self) -> torch.Tensor:
        with torch.inference_mode(False):  # it outlives the caller's mode
            return torch.zeros(1, dtype=torch.int32, device=self._device)

    def arguments(self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> dict[str, Any]:
        config = self.config
        batch_size = (offsets.numel() - 1) // config.features
        output_rows = batch_size if config.is_pooled else indices.numel()
        # Reading the status waits for the kernel, which a graph's capture forbids.
        is_read = config.reports_faults and not (indices.is_cuda and torch.cuda.is_current_stream_capturing())
        values = (
            *self._tables,
            *(indices, offsets, weights),
            torch.empty(output_rows, config.output_columns, dtype=self._output_dtype, device=self._device),
            self._statuses[threading.get_ident()] if is_read else self._unread_status,
            *(batch_size, indices.numel(), config),
        )
        return dict(zip(embedding_bags.arg_names, values, strict=True))

    def __call__(self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, int]:
        config = self.config
        arguments = self.arguments(indices, offsets, weights)
        output, status = arguments["output"], arguments["status"]
        programs = config.features * math.ceil(arguments["batch_size"] / config.bags) * config.chunks
        with torch.cuda.device_of(output):  # Triton launches on the current device
            if programs:
                embedding_bags[(programs,)](**arguments, **COMPILER_OPTIONS, num_warps=_WARPS)
        if status is self._unread_status:
            return output, 0
        if faults := int(status):
            status.zero_()
        return output, faults
