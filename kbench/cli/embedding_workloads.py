"""From the options of an embedding command to its Workload."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kbench.cli.output import note
from kbench.cli.values import Options, flag_of, was_given
from kbench.embeddings.spec import TableSpec, round_up
from kbench.embeddings.workload import DEFAULT_BATCHES, MAX_TABLES, Workload
from kbench.errors import BadInputError, blaming

if TYPE_CHECKING:
    from kbench.embeddings.requests import Request

_PLAIN_FIELDS = (
    *("batch_size", "pooling", "output_dtype", "bounds_check_mode", "weighted", "alpha", "reuse", "ragged", "seed"),
    *("pruning_ratio", "index_remapping", "index_dtype", "fp8_exponent_bits", "fp8_exponent_bias", "batches"),
)
_MIXED_DIM_MULTIPLE = 8


def listed_workload(options: Options) -> Workload:
    names = "num_embeddings_list", "embedding_dim_list", "bag_size_list"
    longest = max((*names, "weights_precision"), key=lambda name: len(options[name]))
    table_count = len(options[longest])
    if table_count > MAX_TABLES:
        raise BadInputError(f"{flag_of(longest)} has {table_count:,} entries; the limit is {MAX_TABLES:,} tables")
    rows, dims, bag_sizes = (_each_table(options, name, table_count, flag_of(longest)) for name in names)
    return _workload(options, rows, dims, bag_sizes, "--embedding-dim-list")


def uniform_workload(options: Options) -> Workload:
    if options["tables"]:
        raise BadInputError("--tables picks tables of a file, so it needs --requests-data-file")
    count = options["num_tables"]
    return _workload(
        options, (options["num_embeddings"],) * count, _dims(options, count), (options["bag_size"],) * count
    )


def replayed_workload(options: Options) -> tuple[Workload, list["Request"]]:
    """Sizes come from the file. A size that the user gives too must agree with it."""
    for name in ("alpha", "reuse", "ragged"):
        if was_given(name) and options[name] != getattr(Workload, name):
            raise BadInputError(f"{flag_of(name)} shapes drawn requests, so it cannot go with --requests-data-file")
    import torch

    from kbench.embeddings.replay import read_requests
    from kbench.embeddings.synthetic import with_weights

    path, tables = options["requests_data_file"], options["tables"]
    typed = {
        name: options[name] for name in ("num_tables", "num_embeddings", "batch_size", "bag_size") if was_given(name)
    }
    recorded = read_requests(path, tables, None if tables else typed.get("num_tables"), typed.get("batch_size"))
    count, rows = len(recorded.indices), recorded.rows_needed
    batch_size = typed.get("batch_size", recorded.batch_size)
    if batch_size > recorded.batch_size:
        raise BadInputError(
            f"--batch-size {batch_size} is more than the {recorded.batch_size:,} bags per table in {path}"
        )
    if typed.get("num_tables", count) != count:
        raise BadInputError(f"--num-tables is {typed['num_tables']}, and {path} gives {count}; choose with --tables")
    if "num_embeddings" in typed:
        if typed["num_embeddings"] < max(rows):
            raise BadInputError(f"--num-embeddings is too small for {path}, which has the index {max(rows) - 1:,}")
        rows = [typed["num_embeddings"]] * count
    batches = min(recorded.batch_size // batch_size, options["batches"] or DEFAULT_BATCHES)
    bag_sizes = recorded.mean_bag_sizes(batches * batch_size)
    if "bag_size" in typed:
        note(f"--bag-size has no effect: the bags come from {path}")
    options = {**options, "batch_size": batch_size, "batches": batches}
    workload = _workload(options, rows, _dims(options, count), bag_sizes, requests_file=path, file_tables=tables)
    return workload, with_weights(
        workload, recorded.requests(batch_size, batches, getattr(torch, workload.index_dtype))
    )


def _dims(options: Options, table_count: int) -> list[int]:
    dim = options["embedding_dim"]
    if not options["mixed"]:
        return [dim] * table_count
    draw = random.Random(options["seed"]).randint
    return [round_up(draw(max(1, dim // 2), dim + dim // 2), _MIXED_DIM_MULTIPLE) for _ in range(table_count)]


def _each_table(options: Options, name: str, table_count: int, counted_by: str) -> tuple[Any, ...]:
    entries = options[name]
    if len(entries) not in (1, table_count):
        raise BadInputError(
            f"{flag_of(name)} has {len(entries)} entries, and {counted_by} gives {table_count} tables; "
            "give one entry per table, or one for all"
        )
    return entries * (table_count // len(entries))


def _workload(
    options: Options,
    rows: Sequence[int],
    dims: Sequence[int],
    bag_sizes: Sequence[float],
    dim_flag: str = "--embedding-dim",
    **more: Any,
) -> Workload:
    row_types = _each_table(options, "weights_precision", len(dims), "the rest of the command")
    with blaming(dim_flag):
        for dim, row_type in set(zip(dims, row_types, strict=True)):
            TableSpec(1, dim, row_type)
    return Workload(
        num_embeddings=tuple(rows),
        dims=tuple(dims),
        bag_sizes=tuple(bag_sizes),
        row_types=row_types,
        managed=options["managed"] != "device",
        **{name: options[name] for name in _PLAIN_FIELDS},
        **more,
    )
