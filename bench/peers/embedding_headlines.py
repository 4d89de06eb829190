"""The default specs beside FBGEMM and torch's operators, and what a second thread gives."""

import torch

import kbench
from kbench.embeddings import EmbeddingBags, synthetic
from kbench.embeddings.benchmark import Benchmark, run_benchmark
from kbench.embeddings.workload import Workload
from kbench.results.text import render
from kbench.timing.settings import Settings


def workload(tables, rows=100_000, row_type="int4", batch_size=512):
    sizes = {"num_embeddings": rows, "dims": 128, "bag_sizes": 20, "row_types": row_type}
    return Workload(**{name: (size,) * tables for name, size in sizes.items()}, batch_size=batch_size)


def on_threads(count, bags):
    def call(*request):
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        return bags(*request)

    return call


for tables in (1, 32):
    settings = Settings(device="cpu", threads=1)
    backends = ["kbench", "fbgemm", "torch"]
    benchmark = Benchmark(name="default", workload=workload(tables), settings=settings, backends=backends)
    print(render(run_benchmark(benchmark), markdown=True), end="\n\n")

for case in (
    workload(32),
    workload(1, batch_size=8192),
    workload(1, 5_000_000, batch_size=8192),
    workload(8, 400_000, "fp16"),
):
    bags = EmbeddingBags(synthetic.make_tables(case, torch.device("cpu")))
    functions = {count: on_threads(count, bags) for count in (1, 2)}
    one, two = kbench.measure_all(functions, inputs=synthetic.make_requests(case), device="cpu").values()
    metric = "kernel_time_us" if one.kernel_time_us and two.kernel_time_us else "wall_time_us"
    print(f"two threads: {one.metrics[metric] / two.metrics[metric]:.2f}x by {metric} on {case.describe()}")
