"""The GPU targets: the Triton kernel beside torch's operators, and beside the bandwidth of a copy."""

import sys

from kbench.embeddings.family import EmbeddingFamily
from kbench.embeddings.formats import ROW_BITS
from kbench.embeddings.settings import EmbeddingSettings
from kbench.embeddings.workload import Workload
from kbench.families.run import run_family
from kbench.report.results import render_with_warnings
from kbench.timing.settings import Settings

LEAST_SPEEDUP, LEAST_PEAK_SHARE_PCT = 2, 80
LARGE_TABLES_BYTES = 4e9


def measure(backends, tables=32, rows=100_000, row_type="int4", **options):
    sizes = {"num_embeddings": rows, "dims": 128, "bag_sizes": 20, "row_types": row_type}
    workload = Workload(**{name: (size,) * tables for name, size in sizes.items()}, **options)
    results = run_family(
        EmbeddingFamily(
            EmbeddingSettings(name="gpu", workload=workload, timing=Settings(device="cuda"), backends=backends)
        )
    )
    print(render_with_warnings(results), end="\n\n")
    if any(result.kernel_time_us is None for result in results):
        sys.exit(1)
    return results


measure(["kbench", "torch"], tables=1)
ours, theirs = measure(["kbench", "torch"])
figures = {"speedup over torch": (theirs.kernel_time_us / ours.kernel_time_us, LEAST_SPEEDUP)}
for row_type, bits in ROW_BITS.items():
    rows = round(LARGE_TABLES_BYTES / 32 / (128 * bits / 8))
    [result] = measure(["kbench"], rows=rows, row_type=row_type, batch_size=4096, batches=8)
    figures[f"{row_type}, % of copy bandwidth"] = result.metrics["peak_share_pct"], LEAST_PEAK_SHARE_PCT
for name, (figure, target) in figures.items():
    print(f"{name}: {figure:.1f} (target {target}: {'met' if figure >= target else 'missed'})")
sys.exit(any(figure < target for figure, target in figures.values()))
