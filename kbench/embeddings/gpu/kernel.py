"""The Triton kernel.

A program sums a few bags of one feature over some 32-bit words of the row. It may cut each bag into parts, which
other threads sum at the same time. CONFIG and ROW are the classes of those names in config.py.
"""

import triton
import triton.language as tl

from kbench.embeddings import plan, spec
from kbench.embeddings.formats import GPU_ROW_ALIGNMENT_BYTES
from kbench.embeddings.gpu.unpack import add_row, in_columns

_FIELDS = plan.FEATURE.names or ()
FIELD_COUNT = tl.constexpr(len(_FIELDS))
ROUTINE, TABLE_OFFSET, ROW_STRIDE, ROWS, COLUMNS, INDEX_LIMIT, REMAPPING_OFFSET, FIRST_COLUMN = (
    tl.constexpr(_FIELDS.index(name))
    for name in (
        *("routine", "table_offset_bytes", "row_stride_bytes", "rows", "columns"),
        *("index_limit", "remapping_offset", "first_column"),
    )
)
BAD_INDEX, BAD_OFFSETS = tl.constexpr(plan.BAD_INDEX), tl.constexpr(plan.BAD_OFFSETS)
PRUNED, NO_REMAPPING = tl.constexpr(spec.PRUNED), tl.constexpr(plan.NO_REMAPPING)
ALIGNMENT_BYTES = tl.constexpr(GPU_ROW_ALIGNMENT_BYTES)


@triton.jit
def _per_bag(scalar: tl.tensor, bags: tl.tensor) -> tl.tensor:
    """Broadcast before comparing: Triton's interpreter broadcasts a scalar comparison as integers, not as a mask."""
    return scalar + tl.zeros(bags.shape, tl.int32)


@triton.jit
def _aligned_words(size_bytes: tl.tensor) -> tl.tensor:
    """Written so that the compiler sees the alignment, and loads 16 bytes at once."""
    return size_bytes // ALIGNMENT_BYTES * (ALIGNMENT_BYTES // 4)


@triton.jit
def _sum_rows(
    feature: tl.tensor,
    inputs: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    word: tl.tensor,
    ROW: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The sum of the rows from each `start` to its `stop`, in column order; and whether one had a bad index."""
    per_word: tl.constexpr = ROW.per_word
    rows_in_flight: tl.constexpr = CONFIG.rows_in_flight
    weights, remapping, indices, sample_weights = inputs
    table = weights + _aligned_words(tl.load(feature + TABLE_OFFSET))
    stride_words = _aligned_words(tl.load(feature + ROW_STRIDE).to(tl.int32))
    index_limit, row_count = tl.load(feature + INDEX_LIMIT).to(tl.int32), tl.load(feature + ROWS).to(tl.uint32)
    remapping_offset = tl.load(feature + REMAPPING_OFFSET)
    has_remapping = _per_bag(remapping_offset, start) != NO_REMAPPING
    in_row = word < stride_words - ROW.header_words

    # Everything that is summed has the tile's shape. Another shape gets its own layout, and its own loads.
    zeros = tl.zeros((start.shape[0], word.shape[1]), tl.float32)
    sums = ()
    for _ in tl.static_range(per_word):
        sums += (zeros,)
    bias_sum = zeros
    any_bad = tl.zeros(start.shape, tl.int1)
    length = stop - start
    for step in range(0, tl.max(length), CONFIG.rows_in_flight):
        # All loads of a step come before their first use, so that they wait for memory together.
        rows = ()
        for ahead in tl.static_range(rows_in_flight):
            index = tl.load(indices + start + step + ahead, mask=ahead < length - step, other=PRUNED)
            if CONFIG.checks_bounds:
                is_bad = (index < PRUNED) | (index >= index_limit)
                any_bad |= is_bad
                index = tl.where(is_bad, 0, index)
            row = index.to(tl.int32)
            if CONFIG.is_remapped:
                is_mapped = (row != PRUNED) & has_remapping
                row = tl.load(remapping + remapping_offset + row, mask=is_mapped, other=row)
            rows += (row,)
        loaded = ()
        for ahead in tl.static_range(rows_in_flight):
            is_kept = rows[ahead].to(tl.uint32, bitcast=True) < row_count  # unsigned, so not if it is negative
            pointers = table + rows[ahead].to(tl.int64) * stride_words
            words = tl.load(pointers + ROW.header_words + word, mask=is_kept & in_row, other=0)
            header = tl.load(pointers, mask=is_kept, other=0) if ROW.header_words else 0
            weight = (
                tl.load(sample_weights + start + step + ahead, mask=is_kept, other=0.0) if CONFIG.is_weighted else 1.0
            )
            loaded += ((words, header, weight),)
        for ahead in tl.static_range(rows_in_flight):
            sums, bias_sum = add_row(sums, bias_sum, loaded[ahead], ROW, CONFIG)
    return in_columns(sums, bias_sum, ROW, CONFIG), any_bad


@triton.jit
def _parts_of(start: tl.tensor, stop: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Cuts each bag into equal runs of rows, with a line of the tile for each."""
    lines: tl.constexpr = CONFIG.bags * CONFIG.parts
    length = stop - start
    part_length = length // CONFIG.parts + tl.minimum(length % CONFIG.parts, 1)
    skipped = tl.minimum(tl.arange(0, CONFIG.parts)[None, :] * part_length, length)
    part_start = start + skipped
    part_stop = part_start + tl.minimum(part_length, length - skipped)
    return tl.reshape(part_start, (lines, 1)), tl.reshape(part_stop, (lines, 1))


@triton.jit
def _write_bags(
    feature: tl.tensor,
    inputs: tl.tuple,
    bags: tl.tuple,
    results: tl.tuple,
    chunk: tl.tensor,
    ROW_NUMBER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    ROW: tl.constexpr = CONFIG.rows[ROW_NUMBER]  # Triton 3.6 cannot take this as an argument
    start, stop, output_row, is_live = bags
    output, status = results
    word = chunk * CONFIG.words + tl.arange(0, CONFIG.words)[None, :]
    if CONFIG.parts == 1:
        sums, any_bad = _sum_rows(feature, inputs, start, stop, word, ROW, CONFIG)
    else:
        part_start, part_stop = _parts_of(start, stop, CONFIG)
        sums, any_bad = _sum_rows(feature, inputs, part_start, part_stop, word, ROW, CONFIG)
        sums = tl.sum(tl.reshape(sums, (start.shape[0], CONFIG.parts, sums.shape[1])), axis=1)
    if CONFIG.is_mean:
        sums /= tl.maximum(stop - start, 1).to(tl.float32)
    column = chunk * (CONFIG.words * ROW.per_word) + tl.arange(0, CONFIG.words * ROW.per_word)[None, :]
    first_column = tl.load(feature + FIRST_COLUMN) // CONFIG.column_multiple * CONFIG.column_multiple
    columns = tl.load(feature + COLUMNS).to(tl.int32) // CONFIG.column_multiple * CONFIG.column_multiple
    pointers = output + output_row.to(tl.int64) * CONFIG.output_columns + first_column + column
    tl.store(pointers, sums.to(output.dtype.element_ty), mask=is_live & (column < columns))
    if CONFIG.reports_faults:
        tl.atomic_or(status + tl.zeros(any_bad.shape, tl.int32), BAD_INDEX, mask=any_bad)


@triton.jit(do_not_specialize=["batch_size", "index_count"])
def embedding_bags(
    features: tl.tensor,
    weights: tl.tensor,
    remapping: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    output: tl.tensor,
    status: tl.tensor,
    batch_size: tl.tensor,
    index_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    # Neighbouring programs take neighbouring chunks of the same rows, which share cache lines.
    chunk, block = tl.program_id(0) % CONFIG.chunks, tl.program_id(0) // CONFIG.chunks
    blocks_per_feature = tl.cdiv(batch_size, CONFIG.bags)
    feature_number, first_bag = block // blocks_per_feature, block % blocks_per_feature * CONFIG.bags
    feature = features + feature_number * FIELD_COUNT
    lane = tl.arange(0, CONFIG.bags)[:, None]
    bag = first_bag + lane
    own_offsets = offsets + feature_number.to(tl.int64) * batch_size
    is_live = bag < batch_size
    start = tl.load(own_offsets + bag, mask=is_live, other=0)
    stop = tl.load(own_offsets + bag + 1, mask=is_live, other=0)
    is_first, is_last = block == 0, block == CONFIG.features * blocks_per_feature - 1
    if CONFIG.reports_faults:
        own_feature = _per_bag(feature_number, bag)
        bad_start = (own_feature == 0) & (bag == 0) & (start != 0)
        bad_end = (own_feature == CONFIG.features - 1) & (bag == batch_size - 1) & (stop != index_count)
        tl.atomic_or(status + 0 * lane, BAD_OFFSETS, mask=(start > stop) | bad_start | bad_end)
    start = tl.minimum(tl.maximum(start, 0), index_count)
    stop = tl.minimum(tl.maximum(stop, start), index_count)

    inputs, results = (weights, remapping, indices, sample_weights), (output, status)
    routine, columns = tl.load(feature + ROUTINE), tl.load(feature + COLUMNS)
    row_count: tl.constexpr = CONFIG.row_count
    for number in tl.static_range(row_count):
        if (routine == number) & (chunk * CONFIG.words * CONFIG.rows[number].per_word < columns):
            if CONFIG.is_pooled:
                _write_bags(feature, inputs, (start, stop, bag, is_live), results, chunk, number, CONFIG)
            else:
                # Each index is a bag. The two ends are forced, so that bad offsets leave no row unwritten.
                first = tl.where(is_first, 0, tl.min(tl.where(is_live, start, index_count)))
                end = tl.where(is_last, index_count, tl.max(stop))
                for position in range(first, end, CONFIG.bags):
                    single = position + lane
                    singles = single, tl.minimum(single + 1, end), single, single < end
                    _write_bags(feature, inputs, singles, results, chunk, number, CONFIG)
