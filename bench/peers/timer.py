"""kbench's timer beside torch.utils.benchmark, on the CPU."""

import torch
from torch.utils.benchmark import Timer

import kbench
from kbench.tables import table
from kbench.timing.selftest import HOST_DELAY_US, after_host_delay
from kbench.units import time_text

torch.set_num_threads(1)
torch.set_grad_enabled(False)
matrix = torch.randn(128, 128)
functions = {"128 x 128 matmul": lambda: matrix @ matrix}
functions[f"the same after {HOST_DELAY_US} us of Python"] = after_host_delay(functions["128 x 128 matmul"])
results = kbench.measure_all(functions)
for width, steps, batch in ((32, 50, 1), (128, 30, 8), (8, 200, 2)):
    gru, sequence = torch.nn.GRU(width, width), torch.randn(steps, batch, width)
    name = f"GRU of width {width}, {steps} steps, batch {batch}"
    functions[name] = lambda gru=gru, sequence=sequence: gru(sequence)
    results[name] = kbench.measure(functions[name])

rows = [
    {
        "call": name,
        "torch.utils.benchmark": time_text(
            Timer("f()", globals={"f": functions[name]}).blocked_autorange().median * 1e6
        ),
        "wall time": time_text(result.wall_time_us),
        "Kineto, raw": time_text(result.metrics["kernel_time_raw_us"]),
        "kernel time": time_text(result.kernel_time_us),
        "kernel / wall": f"{result.kernel_time_us / result.wall_time_us:.3f}",
    }
    for name, result in results.items()
]
print(table(rows, markdown=True))
plain, delayed = (result.kernel_time_us for result in list(results.values())[:2])
print(f"\nThe delay moved kernel time by {100 * (delayed / plain - 1):+.1f}%.")
