"""What `measure` itself costs: whole calls on small and large work, and 1,000 calls in one process."""

import time
from statistics import median

import psutil
import torch
from torch.utils.benchmark import Timer

import kbench
from kbench.tables import table

torch.set_num_threads(1)
torch.set_grad_enabled(False)


def elapsed_s(run):
    start_s = time.perf_counter()
    run()
    return time.perf_counter() - start_s


vector, small, large = torch.ones(8), torch.randn(128, 128), torch.randn(1280, 1280)
deep = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10_000)))
functions = {
    "one tiny operator": vector.sin,
    "128 x 128 matmul": lambda: small @ small,
    "1,280 x 1,280 matmul": lambda: large @ large,
    "10,000 operators": lambda: deep(vector),
}
rows = []
for name, fn in functions.items():
    timer = Timer("f()", globals={"f": fn})
    ours_s, theirs_s = (
        median(elapsed_s(run) for _ in range(3)) for run in (lambda fn=fn: kbench.measure(fn), timer.blocked_autorange)
    )
    rows.append({"call": name, "measure": f"{ours_s:.2f} s", "Timer.blocked_autorange": f"{theirs_s:.2f} s"})
print(table(rows, markdown=True), end="\n\n")

rows = []
for hundred in range(10):
    start_s = time.perf_counter()
    times_us = [kbench.measure(functions["128 x 128 matmul"], warmup_ms=2, iters=50).kernel_time_us for _ in range(100)]
    row = {"calls": f"{100 * (hundred + 1):,}", "kernel time": f"{median(filter(None, times_us)):.1f} us"}
    row |= {"withheld": str(times_us.count(None)), "each took": f"{(time.perf_counter() - start_s) * 10:.0f} ms"}
    rows.append({**row, "memory": f"{psutil.Process().memory_info().rss / 1e6:.0f} MB"})
print(table(rows, markdown=True))
