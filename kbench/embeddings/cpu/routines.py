"""The loops over one table's bags, compiled for each Variant.

A routine takes the addresses of the job, the feature and the feature's offsets, and a range of bags. Without
pooling, each index is a bag. It reads nothing outside its tensors, whatever they hold, and returns a status.
"""

from typing import Any

import numpy as np
from numba import float32, types

from kbench.embeddings.cpu import intrinsics
from kbench.embeddings.cpu.intrinsics import c_function, inlined, is_outside, prefetch, unlikely
from kbench.embeddings.cpu.records import JOB, PLAN, Variant
from kbench.embeddings.cpu.target import Target
from kbench.embeddings.cpu.tile import Tile
from kbench.embeddings.formats import OUTPUT_BYTES
from kbench.embeddings.plan import BAD_INDEX, FEATURE
from kbench.embeddings.spec import PRUNED

# Prefetch distances, in cache lines. The far one covers the latency of memory. A busy core drops some
# prefetches, so rows of large tables are asked for a second time, at the near one.
_NEAR_LINES = 112
_FAR_LINES = 256
_MOST_ROWS_AHEAD = 192
_INDEX_BYTES_AHEAD = 2048

job_at, plan_at, feature_at = map(intrinsics.record_at, (JOB, PLAN, FEATURE))
int32s_at, floats_at = map(intrinsics.array_at, (np.int32, np.float32))


def build_routine(variant: Variant, target: Target) -> Any:
    # numba takes these as constants, and drops the branches that they rule out.
    tile = Tile(variant, target.registers())
    zeros, add_row, store = tile.zeros, tile.add_row, tile.store
    copy_row, prefetch_tile = tile.copy_row, tile.prefetch
    tile_count, tile_columns, last_tile_column = tile.count, tile.columns, variant.dim - tile.columns
    is_pooled, is_weighted, is_remapped = variant.is_pooled, variant.is_weighted, variant.is_remapped
    is_copy = variant.output_dtype == "int8"
    row_bytes, value_bits = variant.row_format.byte_of(variant.dim), variant.row_format.bits
    output_item_bytes = OUTPUT_BYTES[variant.output_dtype]
    near, far = (max(2, min(_MOST_ROWS_AHEAD, lines // len(tile.line_offsets))) for lines in (_NEAR_LINES, _FAR_LINES))
    is_large, index_bytes = variant.is_large, variant.index_bytes
    ahead = far if is_large else near
    indices_at, offsets_at = (intrinsics.array_at(f"i{size}") for size in (variant.index_bytes, variant.offset_bytes))

    @inlined
    def row_address(index: int, table: Any) -> int:
        """`index` must be in bounds. A pruned row reads as zeros, which avoids an unpredictable branch."""
        first_row, rows, remapping, _, zero_row = table
        if not is_remapped:
            return first_row + index * row_bytes
        row = int32s_at(remapping)[index]
        return zero_row if is_outside(row, rows) else first_row + row * row_bytes

    @inlined
    def prefetch_row(index: int, table: Any, skip_bytes: int) -> None:
        if is_remapped and is_outside(index, table[3]):
            index = 0
        prefetch_tile(row_address(index, table) + skip_bytes)

    @c_function(types.int64, arguments=5)
    def routine(job_address: int, feature_address: int, offsets_address: int, first: int, end: int) -> int:
        job, feature = job_at(job_address), feature_at(feature_address)
        plan = plan_at(job.plan)
        indices, offsets = indices_at(job.indices), offsets_at(offsets_address)
        weights = floats_at(job.sample_weights)
        index_count, index_limit, is_mean = job.index_count, feature.index_limit, plan.is_mean
        remapping = job.remapping + 4 * feature.remapping_offset
        zero_row = job.weights + feature.zero_row_offset_bytes
        table = job.weights + feature.table_offset_bytes, feature.rows, remapping, index_limit, zero_row
        first_output = job.output + feature.first_column * output_item_bytes
        output_row_bytes = plan.output_columns * output_item_bytes
        indices_ahead = job.indices + _INDEX_BYTES_AHEAD
        status = 0

        first_position = min(max(offsets[first], 0), index_count) if is_pooled else first
        last_position = (min(offsets[end], index_count) if is_pooled else end) - 1
        last_position = max(last_position, 0)
        for position in range(first_position, min(first_position + ahead, last_position)):
            prefetch_row(indices[position], table, 0)

        # With ragged bags the CPU mispredicts each loop's end. It recovers sooner if the bounds are read a bag early.
        stop = first_position
        next_stop = min(max(offsets[first + 1], stop), index_count) if is_pooled else 0
        for bag in range(first, end):
            start, stop = (stop, next_stop) if is_pooled else (bag, bag + 1)
            if is_pooled:
                next_stop = min(max(offsets[min(bag + 2, end)], stop), index_count)
            output = first_output + bag * output_row_bytes
            factor = float32(1) / float32(max(stop - start, 1)) if is_pooled and is_mean else float32(1)
            for tile_number in range(tile_count):
                column = min(tile_number * tile_columns, last_tile_column)
                skip_bytes = column * value_bits >> 3
                sums = zeros()
                for position in range(start, stop):
                    if is_remapped:
                        prefetch(remapping + 4 * indices[min(position + 2 * ahead, last_position)])
                    prefetch_row(indices[min(position + ahead, last_position)], table, skip_bytes)
                    if is_large:
                        prefetch_row(indices[min(position + near, last_position)], table, skip_bytes)
                        prefetch(indices_ahead + position * index_bytes)
                    index = indices[position]
                    if not unlikely(is_outside(index, index_limit)):
                        row = row_address(index, table)
                    elif index == PRUNED:
                        row = zero_row
                    else:
                        row = row_address(0, table)
                        status = BAD_INDEX
                    if is_copy:
                        copy_row(row, output)
                    else:
                        sums = add_row(sums, row, skip_bytes, weights[position] if is_weighted else float32(1))
                if not is_copy:
                    store(sums, output + column * output_item_bytes, factor)
        return status

    return routine
