"""kbench's CPU kernel beside FBGEMM's, over a grid of shapes.

    python bench/peers/embedding_grid.py [tuned|fresh|small] [--match TEXT] [--threads N]

Set THP_MEM_ALLOC_ENABLE=1 to give FBGEMM huge pages too, or NUMBA_CPU_NAME=haswell for AVX2.
"""

from statistics import geometric_mean
from typing import Any

import click

from kbench.embeddings.family import EmbeddingFamily
from kbench.embeddings.formats import ROW_BITS
from kbench.embeddings.settings import EmbeddingSettings
from kbench.embeddings.workload import Workload
from kbench.families.run import run_family
from kbench.tables import table
from kbench.timing.settings import Settings
from kbench.units import time_text

IN_CACHE_BYTES, OUT_OF_CACHE_BYTES = 4e6, 400e6
NEAR_MEMORY_LIMIT_PCT = 80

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
    # Added after tuning. Only the ragged one has led to a change in the kernel.
    "fresh": [
        (26, 16, 3, 4096, {"ragged": True}),
        (3, 48, 64, 128, {"index_dtype": "int64", "bounds_check_mode": 1}),
        (10, 80, 12, 333, {"pooling": "mean", "output_dtype": "fp32"}),
        (6, 192, 32, 100, {"alpha": 1.3, "output_dtype": "bf16"}),
        (5, 136, 150, 24, {"weighted": True, "reuse": 0.3}),
        (2, 520, 7, 900, {}),
        (2, 96, 10, 600, {"pooling": "none"}),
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


@click.command(help=__doc__)
@click.argument("grid", type=click.Choice(list(SHAPES)), default="tuned")
@click.option("--match", default="", help="Only the cases whose description holds each of these words.")
@click.option("--threads", default=1)
def main(grid: str, match: str, threads: int) -> None:
    metric = "wall_time_us" if grid == "small" else "kernel_time_us"
    ratios: dict[str, list[float]] = {}
    for row_type in ROW_BITS:
        for total_bytes in (IN_CACHE_BYTES, OUT_OF_CACHE_BYTES):
            for shape in SHAPES[grid]:
                case = workload(row_type, total_bytes, shape)
                size = "small-tables" if total_bytes == IN_CACHE_BYTES else "large-tables"
                label = f"{size} {case.describe()}"
                if not all(word in label for word in match.split()):
                    continue
                settings = Settings(device="cpu", threads=threads, warmup_ms=50, budget_ms=250)
                results = run_family(
                    EmbeddingFamily(
                        EmbeddingSettings(name="grid", workload=case, timing=settings, backends=["kbench", "fbgemm"])
                    )
                )
                ours, theirs = (
                    next(r for r in results if r.params["backend"] == name) for name in ("kbench", "fbgemm")
                )
                if theirs.is_handicapped:
                    raise click.ClickException("FBGEMM runs its scalar kernel, which is no baseline")
                if metric not in ours.metrics or metric not in theirs.metrics:
                    click.echo(f"no time   {label}: {ours.error or theirs.error or 'the machine is busy'}")
                    continue
                ratio = theirs.metrics[metric] / ours.metrics[metric]
                share_pct = ours.metrics.get("peak_share_pct")
                limit = f"{share_pct:3.0f}% of peak" if share_pct else " " * 12
                click.echo(f"{ratio:6.2f}x {time_text(ours.metrics[metric]):>9} {limit}  {label}")
                kind = "integer" if row_type.startswith("int") else "fp8" if row_type == "fp8" else "fp16 and fp32"
                where = "out of cache" if "out of" in ours.method.cache_state else "in or partly in cache"
                groups = [f"{kind} rows", f"{kind} rows, {where}"]
                if share_pct and share_pct < NEAR_MEMORY_LIMIT_PCT:
                    groups.append(f"{kind} rows, out of cache, under {NEAR_MEMORY_LIMIT_PCT}% of peak")
                for group in groups:
                    ratios.setdefault(group, []).append(ratio)
    rows = [
        {
            "FBGEMM's time over kbench's": group,
            "cases": str(len(values)),
            "geometric mean": f"{geometric_mean(values):.2f}x",
            "worst": f"{min(values):.2f}x",
        }
        for group, values in sorted(ratios.items())
    ]
    click.echo(f"\n{table(rows)}")


if __name__ == "__main__":
    main()
