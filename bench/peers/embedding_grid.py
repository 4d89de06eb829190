"""kbench's CPU kernel beside FBGEMM's, over a grid of shapes.

    python bench/peers/embedding_grid.py [tuned|fresh|small] [--avx2] [--rows TYPES] [--match TEXT] [--threads N]

To run a grid in pieces, repeat the command with --log FILE --seconds N. Set THP_MEM_ALLOC_ENABLE=1 to give FBGEMM
huge pages too.
"""

import ctypes
import functools
import itertools
import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click
import torch
from embedding_avx2 import hold_fbgemm_to_avx2

import kbench
from kbench.embeddings import Tables, TableSpec, synthetic
from kbench.embeddings.backends.choose import factory_of, handicap_of
from kbench.embeddings.cpu.target import host_target
from kbench.embeddings.formats import ROW_BITS
from kbench.embeddings.reference import find_error
from kbench.embeddings.traffic import footprint
from kbench.embeddings.workload import Workload
from kbench.tables import table
from kbench.timing.devices.cpu import Cpu
from kbench.units import time_text

SAMPLE_ROWS = 1009
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # options of glibc's mallopt
TABLE_BYTES = {"small-tables": 4e6, "large-tables": 400e6}

# Tables, D, L, B and further options. Each runs with every row type, in cache and out of it.
SHAPES = {
    # Fixed before any tuning.
    "tuned": [
        (4, 4, 20, 512, {}),
        (4, 24, 10, 1024, {"weighted": True}),
        (2, 64, 1, 8192, {}),
        (8, 64, 40, 64, {"alpha": 1.15}),
        (4, 100, 5, 2048, {}),
        (1, 128, 20, 512, {}),
        (64, 128, 200, 1, {}),
        (4, 256, 20, 256, {"weighted": True, "alpha": 1.05}),
        (2, 360, 100, 64, {}),
        (1, 1024, 20, 512, {}),
    ],
    # Chosen after the tuning. Only the first has led to a change in the kernel.
    "fresh": [
        (12, 32, 4, 1024, {"ragged": True}),
        (3, 56, 50, 96, {"index_dtype": "int64", "bounds_check_mode": 1}),
        (20, 88, 9, 40, {"pooling": "mean", "output_dtype": "fp32"}),
        (6, 224, 27, 70, {"alpha": 1.2, "output_dtype": "bf16"}),
        (5, 160, 90, 16, {"weighted": True, "reuse": 0.3}),
        (2, 640, 6, 500, {}),
        (3, 144, 8, 300, {"pooling": "none"}),
    ],
    # Under 10,000 lookups, where wall time is what counts.
    "small": [(1, 128, 20, 1, {}), (8, 32, 1, 1, {}), (4, 200, 10, 16, {"weighted": True})],
}


def workload(row_type: str, total_bytes: float, shape: tuple[int, int, int, int, dict[str, Any]]) -> Workload:
    tables, dim, bag_size, batch_size, options = shape
    row_bytes = dim * ROW_BITS[row_type] // 8 + 4 * row_type.startswith("int")
    return Workload(
        num_embeddings=(round(total_bytes / tables / row_bytes),) * tables,
        dims=(dim,) * tables,
        bag_sizes=(bag_size,) * tables,
        row_types=(row_type,) * tables,
        batch_size=batch_size,
        **options,
    )


@functools.cache
def table_memory() -> torch.Tensor:
    """One buffer for every case, since touching fresh pages takes longer than timing."""
    return Tables([TableSpec(round(1.01 * max(TABLE_BYTES.values()) / 1024), 256, "fp32")]).buffer


def keep_freed_memory() -> None:
    """The same for FBGEMM's copy of the tables: glibc then reuses its pages."""
    table_memory()  # first, so that it is mapped as any tables are
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)


def quick_tables(case: Workload) -> Tables:
    """Random rows that repeat, which are as slow to look up as any."""
    tables = Tables(case.specs)
    tables.buffer = table_memory()[: len(tables.buffer)]
    tables.buffer[tables.zero_row_offset_bytes :] = 0
    sample = Tables([replace(case.specs[0], rows=SAMPLE_ROWS)]).fill_random().rows(0)
    for number in range(len(case.specs)):
        rows = tables.rows(number)
        whole = len(rows) - len(rows) % SAMPLE_ROWS
        rows[:whole].view(-1, sample.numel()).copy_(sample.flatten())
        rows[whole:] = sample[: len(rows) - whole]
    return tables


def compare(case: Workload, metric: str, threads: int) -> dict[str, Any] | None:
    """FBGEMM's time over kbench's, or None if either has no time."""
    tables, requests = quick_tables(case), synthetic.make_requests(case)
    kernels = {name: factory_of(name, case, tables.device)(tables, case.lookup) for name in ("kbench", "fbgemm")}
    if handicap := handicap_of("fbgemm", tables.device):
        raise click.ClickException(handicap.message)
    for name, kernel in kernels.items():
        if error := find_error(tables, case.lookup, requests[0], kernel(*requests[0])):
            raise click.ClickException(f"{name} is wrong on {case.describe()}: {error}")
    inputs = [tuple(request) for request in requests]
    results = kbench.measure_all(kernels, inputs=inputs, device="cpu", threads=threads, warmup_ms=20, budget_ms=150)
    ours, theirs = (result.metrics.get(metric) for result in results.values())
    if not ours or not theirs:
        return None
    return {
        "ratio": theirs / ours,
        "time_us": ours,
        "row_type": case.row_types[0],
        "is_out_of_cache": footprint(case, tables, requests, Cpu.memory_line_bytes).is_out_of_cache(Cpu().cache_bytes),
    }


def summary(records: list[dict[str, Any]]) -> str:
    ratios: dict[str, list[float]] = {}
    for record in records:
        kind = {"fp8": "fp8", "fp16": "fp16 and fp32", "fp32": "fp16 and fp32"}.get(record["row_type"], "integer")
        where = "out of cache" if record["is_out_of_cache"] else "in or partly in cache"
        for group in (f"{kind} rows", f"{kind} rows, {where}"):
            ratios.setdefault(group, []).append(record["ratio"])
    return table(
        [
            {
                "FBGEMM's time over kbench's": group,
                "cases": str(len(values)),
                "geometric mean": f"{geometric_mean(values):.2f}x",
                "worst": f"{min(values):.2f}x",
            }
            for group, values in sorted(ratios.items())
        ]
    )


@click.command(help=__doc__)
@click.argument("grid", type=click.Choice(list(SHAPES)), default="tuned")
@click.option("--avx2", is_flag=True, help="Hold both kernels to AVX2.")
@click.option("--rows", default="int2,int4,int8,fp16,fp32", show_default=True, help="FBGEMM takes minutes on fp8.")
@click.option("--match", default="", help="Only the cases whose description holds each of these words.")
@click.option("--threads", default=1)
@click.option("--log", type=Path, help="Keep each result in this file, and skip the cases that it has.")
@click.option("--seconds", default=math.inf, help="Start no case after this long.")
def main(grid: str, avx2: bool, rows: str, match: str, threads: int, log: Path | None, seconds: float) -> None:
    deadline_s = time.monotonic() + seconds
    torch.set_grad_enabled(False)
    keep_freed_memory()
    if avx2:
        os.environ["NUMBA_CPU_NAME"] = "haswell"
        hold_fbgemm_to_avx2()
    setup = f"kbench for {host_target().cpu}, FBGEMM {'held to AVX2' if avx2 else 'as it chooses'}, threads: {threads}"
    click.echo(setup)
    logged = map(json.loads, log.read_text().splitlines() if log and log.exists() else [])
    known = {record["case"]: record for record in logged if record["setup"] == setup}
    cases = {}
    for row_type, size, shape in itertools.product(rows.split(","), TABLE_BYTES, SHAPES[grid]):
        case = workload(row_type, TABLE_BYTES[size], shape)
        label = f"{size} {case.describe()}"
        if all(word in label for word in match.split()):
            cases[label] = case
    for label, case in cases.items():
        is_due = label not in known and time.monotonic() < deadline_s
        if is_due and (record := compare(case, "wall_time_us" if grid == "small" else "kernel_time_us", threads)):
            known[label] = {"setup": setup, "case": label, **record}
            if log:
                with log.open("a") as file:
                    print(json.dumps(known[label]), file=file)
        if label in known:
            click.echo(f"{known[label]['ratio']:6.2f}x {time_text(known[label]['time_us']):>9}  {label}")
    records = [known[label] for label in cases if label in known]
    click.echo(f"\n{summary(records)}\n\n{len(records)} of {len(cases)} cases have a time")


if __name__ == "__main__":
    main()
