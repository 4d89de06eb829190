"""The default specs beside FBGEMM and torch's operators, and what a second thread gives."""

import torch

import kbench
from kbench.embeddings import EmbeddingBags, synthetic
from kbench.embeddings.benchmark import Benchmark, run_benchmark
from kbench.embeddings.traffic import footprint
from kbench.embeddings.workload import Workload
from kbench.report.results import render
from kbench.timing.devices.cpu import Cpu
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state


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
    tables, requests = synthetic.make_tables(case, torch.device("cpu")), synthetic.make_requests(case)
    functions = {count: on_threads(count, EmbeddingBags(tables)) for count in (1, 2)}
    one, two = kbench.measure_all(functions, inputs=requests, device="cpu").values()
    metric = "kernel_time_us" if one.kernel_time_us and two.kernel_time_us else "wall_time_us"
    traffic_gb_s = footprint(case, tables, requests).traffic_bytes / two.metrics[metric] / 1e3
    with preserved_state(threads=2):
        share = traffic_gb_s / Cpu().peak_bandwidth_gb_s()
    ratio = one.metrics[metric] / two.metrics[metric]
    print(f"two threads: {ratio:.2f}x by {metric}, at {share:.0%} of their memory peak, on {case.describe()}")
