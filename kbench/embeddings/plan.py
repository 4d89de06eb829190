"""What both kernels are told about each feature, and what they report back."""

from collections.abc import Mapping, Sequence

import numpy as np

from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables

# Bits of a kernel's status.
BAD_INDEX = 1
BAD_OFFSETS = 2
NO_MEMORY = 4

NO_REMAPPING = -1

# A feature is one table's share of a batch. Several features may read the same table.
FEATURE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "routine",  # on the CPU an address, on a GPU the number of a row format
            "table_offset_bytes",
            "row_stride_bytes",
            "rows",
            "columns",  # of output
            "index_limit",
            "remapping_offset",
            "zero_row_offset_bytes",
            "first_column",
        )
    ]
)


def feature_records(
    tables: Tables, feature_tables: Sequence[int], lookup: Lookup, table_routines: Mapping[int, int]
) -> np.ndarray:
    records = np.zeros(len(feature_tables), FEATURE)
    remappings, index_limits = tables.remappings, tables.index_limits
    first_column = 0
    for feature, table in enumerate(feature_tables):
        spec = tables.specs[table]
        records[feature] = (
            table_routines[table],
            tables.offsets_bytes[table],
            tables.strides_bytes[table],
            spec.rows,
            lookup.columns_of(spec),
            index_limits[table],
            NO_REMAPPING if remappings[table] is None else tables.remapping_offsets[table],
            tables.zero_row_offset_bytes,
            first_column,
        )
        first_column += spec.dim if lookup.is_pooled else 0
    return records
