"""The memory that a workload really has to touch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from kbench.embeddings.formats import CACHE_LINE_BYTES
from kbench.embeddings.requests import Request
from kbench.embeddings.spec import PRUNED
from kbench.embeddings.tables import Tables
from kbench.embeddings.workload import Workload
from kbench.results.result import Notice, Result
from kbench.results.statistics import median
from kbench.units import bytes_text, percent_text

_GPU_SECTOR_BYTES = 32  # a GPU fills its cache lines a sector at a time
_SAMPLED_BATCHES = 3
_OUT_OF_CACHE_MULTIPLE = 2  # below this, so many reads hit the cache that memory is not the limit


@dataclass(frozen=True)
class Footprint:
    # An entry a batch where batches differ in size, and otherwise one for all.
    batch_fbgemm_bytes: list[int]
    batch_traffic_bytes: list[int]
    working_set_bytes: int  # of the whole rotation

    @property
    def traffic_bytes(self) -> int:
        return round(fmean(self.batch_traffic_bytes))

    def is_out_of_cache(self, cache_bytes: int | None) -> bool:
        return cache_bytes is not None and self.working_set_bytes > _OUT_OF_CACHE_MULTIPLE * cache_bytes

    def add_to(self, result: Result, cache_bytes: int | None, peak_gb_s: float | None) -> None:
        result.metrics |= {"traffic_bytes": self.traffic_bytes, "working_set_bytes": self.working_set_bytes}
        if result.method["cache"] == "warm":
            result.method["cache_state"] = self.cache_state(cache_bytes)
        if not result.kernel_time_us:
            return
        result.metrics["bandwidth_gb_s"] = _rate_gb_s(self.batch_fbgemm_bytes, result)
        traffic_gb_s = result.metrics["traffic_gb_s"] = _rate_gb_s(self.batch_traffic_bytes, result)
        if peak_gb_s is None:
            return
        share_pct = 100 * traffic_gb_s / peak_gb_s
        result.metrics |= {"peak_bandwidth_gb_s": peak_gb_s, "peak_share_pct": share_pct}
        if share_pct > 100:
            message = f"traffic is {percent_text(share_pct)} of the memory peak, so a cache serves part of it"
            result.warnings.append(Notice("above_peak", f"{message}: try --cache cold, or larger tables"))

    def cache_state(self, cache_bytes: int | None) -> str:
        touched = bytes_text(self.working_set_bytes)
        if cache_bytes is None:
            return f"working set of {touched}, cache size unknown"
        if self.working_set_bytes <= cache_bytes:
            return f"working set fits in cache ({touched} of {bytes_text(cache_bytes)})"
        where = "out of" if self.is_out_of_cache(cache_bytes) else "partly in"
        return f"working set {where} cache ({touched}, cache {bytes_text(cache_bytes)})"


def footprint(workload: Workload, tables: Tables, requests: Sequence[Request]) -> Footprint:
    """`requests` are on the CPU."""
    line_bytes = CACHE_LINE_BYTES if tables.device.type == "cpu" else _GPU_SECTOR_BYTES
    indices = [request.indices.numpy() for request in requests]
    bounds = [request.table_bounds(len(tables.specs)) for request in requests]
    is_even = all(own == bounds[0] for own in bounds)
    sampled = range(0, len(requests), -(-len(requests) // _SAMPLED_BATCHES) if is_even else 1)
    batch_lines, rotation_lines = np.zeros(len(sampled), int), 0
    for table, (limit, pruning) in enumerate(zip(tables.index_limits, tables.remappings, strict=True)):
        remapping = None if pruning is None else pruning.cpu().numpy()
        layout = tables.specs[table].row_bytes, tables.strides_bytes[table], line_bytes
        batches = [own[ends[table] : ends[table + 1]] for own, ends in zip(indices, bounds, strict=True)]
        batch_lines += [_table_lines(_distinct([batches[n]], limit), remapping, *layout) for n in sampled]
        rotation_lines += _table_lines(_distinct(batches, limit), remapping, *layout)
    sizes = (
        [workload]
        if is_even
        else [replace(workload, bag_sizes=tuple(np.diff(own) / workload.batch_size)) for own in bounds]
    )
    request_bytes = {part.data_ptr(): part.nbytes for request in requests for part in request if part is not None}
    return Footprint(
        [size.fbgemm_bytes for size in sizes],
        [
            round(lines * line_bytes) + size.request_bytes + size.output_bytes
            for lines, size in zip([batch_lines.mean()] if is_even else batch_lines.tolist(), sizes, strict=True)
        ],
        rotation_lines * line_bytes + sum(request_bytes.values()) + workload.output_bytes,
    )


def _rate_gb_s(batch_bytes: Sequence[int], result: Result) -> float:
    """Calls take the batches in order, so each one's time is set against its own bytes."""
    times_us = result.samples["kernel_time_us"]
    return (
        1
        / median([time_us / max(1, batch_bytes[call % len(batch_bytes)]) for call, time_us in enumerate(times_us)])
        / 1e3
    )


def _distinct(batches: Sequence[np.ndarray], limit: int) -> np.ndarray:
    is_seen = np.zeros(limit + 1, bool)  # a pruned index, -1, lands on the extra place
    for indices in batches:
        is_seen[indices.astype(np.intp)] = True
    return np.flatnonzero(is_seen[:limit])


def _table_lines(
    indices: np.ndarray, remapping: np.ndarray | None, row_bytes: int, stride_bytes: int, line_bytes: int
) -> int:
    if remapping is None:
        return _lines(indices, row_bytes, stride_bytes, line_bytes)
    rows = np.sort(remapping[indices]).astype(np.intp)
    entry_bytes = remapping.itemsize
    return _lines(indices, entry_bytes, entry_bytes, line_bytes) + _lines(
        rows[rows != PRUNED], row_bytes, stride_bytes, line_bytes
    )


def _lines(sorted_rows: np.ndarray, row_bytes: int, stride_bytes: int, line_bytes: int) -> int:
    starts = sorted_rows * stride_bytes
    first, last = starts // line_bytes, (starts + row_bytes - 1) // line_bytes
    first[1:] = np.maximum(first[1:], last[:-1] + 1)  # a line that two rows share counts once
    return int((last - first + 1).sum())
