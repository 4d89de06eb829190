"""One batch of lookups, and what can be wrong with it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kbench.embeddings.spec import PRUNED


class Request(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    per_sample_weights: torch.Tensor | None

    def to(self, device: torch.device | str) -> "Request":
        weights = self.per_sample_weights
        return Request(
            self.indices.to(device), self.offsets.to(device), weights if weights is None else weights.to(device)
        )

    def table_bounds(self, table_count: int) -> list[int]:
        """Where each table's indices start, and where the last one's end."""
        return self.offsets[:: max(1, (len(self.offsets) - 1) // table_count)].tolist()

    def indices_by_table(self, table_count: int) -> Sequence[torch.Tensor]:
        return self.indices.tensor_split(self.table_bounds(table_count)[1:-1])


def find_offset_fault(offsets: torch.Tensor, index_count: int) -> str | None:
    if offsets[0] != 0 or offsets[-1] != index_count:
        return (
            f"offsets run from {int(offsets[0]):,} to {int(offsets[-1]):,}, not from 0 to the {index_count:,} indices"
        )
    if len(falls := (offsets[1:] < offsets[:-1]).nonzero()):
        place = int(falls[0])
        return f"offsets fall from {int(offsets[place]):,} to {int(offsets[place + 1]):,} at entry {place + 1:,}"
    return None


def find_fault(request: Request, index_limits: Sequence[int]) -> str | None:
    """The first bad offset or index, in words."""
    if fault := find_offset_fault(request.offsets, len(request.indices)):
        return fault
    for table, (indices, limit) in enumerate(
        zip(request.indices_by_table(len(index_limits)), index_limits, strict=True)
    ):
        if len(bad := indices[(indices < PRUNED) | (indices >= limit)]):
            return f"index {int(bad[0]):,} is outside table {table}, which has {limit:,} rows"
    return None
