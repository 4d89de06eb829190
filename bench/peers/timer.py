"""The CPU timer against its targets, and beside torch.utils.benchmark.

python bench/peers/timer.py [cost] [ordinary] [delayed] [nested] [--loaded]
"""

import contextlib
import functools
import resource
import subprocess
import sys
import time
import timeit
from statistics import median

import click
import numba
import numpy as np
import torch
from torch.nn import functional
from torch.utils.benchmark import Timer

import kbench
from kbench.tables import table
from kbench.timing.selftest import HOST_DELAY_US, after_host_delay
from kbench.timing.spins import spin_in_python
from kbench.units import time_text

REPEATS = 10
KERNEL_TIMES_US = (20, 100, 1000)


def total(values, count):
    result = np.float32(0)
    for number in range(count):
        result += values[number % 1024]
    return result


def ordinary_calls():
    small, rows, vector, large = torch.randn(4096), torch.randn(8, 1024), torch.randn(65_536), torch.randn(1024, 1024)
    a, b, c = torch.randn(32, 32), torch.randn(128, 128), torch.randn(640, 640)
    image, window = torch.randn(1, 16, 32, 32), torch.randn(16, 16, 3, 3)
    heads, indices = torch.randn(1, 4, 64, 32), torch.randint(1024, (256,))
    mlp = torch.nn.Sequential(torch.nn.Linear(1024, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
    array, compiled_total = vector.numpy(), numba.njit(total)
    return {
        "add": lambda: small + small,
        "32 x 32 matmul": lambda: a @ a,
        "sum": vector.sum,
        "relu": vector.relu,
        "softmax": lambda: rows.softmax(-1),
        "layer_norm": lambda: functional.layer_norm(rows, (1024,)),
        "eager RMSNorm": lambda: rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-6),
        "cat": lambda: torch.cat([vector, vector]),
        "to bf16": vector.bfloat16,
        "128 x 128 matmul": lambda: b @ b,
        "embedding": lambda: functional.embedding(indices, large),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        "conv2d": lambda: torch.conv2d(image, window),
        "mlp": lambda: mlp(rows),
        "NumPy add": lambda: array + array,
        "NumPy exp": lambda: np.exp(array),
        "numba": lambda: compiled_total(array, 100_000),
        "transposed copy": lambda: large.t().contiguous(),
        "sort": vector.sort,
        "640 x 640 matmul": lambda: c @ c,
    }


def ordinary():
    rows, good = [], 0
    calls = ordinary_calls()
    for name, call in calls.items():
        results = [kbench.measure(call) for _ in range(REPEATS)]
        timed = [result for result in results if result.kernel_time_us]
        good += sum(result.kernel_time_us <= result.wall_time_us for result in timed)
        shares = [result.kernel_time_us / result.wall_time_us for result in timed]
        rows.append(
            {
                "call": name,
                "with a kernel time": str(len(timed)),
                "kernel time": time_text(median(result.kernel_time_us for result in timed)),
                "kernel / wall": f"{min(shares):.3f} to {max(shares):.3f}",
            }
        )
    print(table(rows, markdown=True))
    print(f"\n{good} of {REPEATS * len(calls)} have a kernel time that is not above wall time.\n")


def kernels_by_size():
    """For each kind of kernel, a function from a number of elements to a call."""
    values = np.ones(1024, np.float32)
    compiled_total = numba.njit(total)
    c_total = numba.cfunc("float32(CPointer(float32), int64)")(total).ctypes
    pointer = values.ctypes.data_as(c_total.argtypes[0])

    @torch.library.custom_op("peers::total", mutates_args=())
    def custom_total(tensor: torch.Tensor, count: int) -> torch.Tensor:
        return torch.full((1,), compiled_total(tensor.numpy(), count))

    def numpy_operator(count):
        base = np.full(count, 1.5)
        return lambda: base**1.7

    return {
        "torch": lambda count: torch.rand(count).lgamma,
        "numba": lambda count: functools.partial(compiled_total, values, count),
        "NumPy function": lambda count: functools.partial(np.sin, np.ones(count)),
        "NumPy operator": numpy_operator,
        "ctypes": lambda count: functools.partial(c_total, pointer, count),
        "custom operator": lambda count: functools.partial(custom_total, torch.from_numpy(values), count),
    }


def sized_to(time_us, make_call):
    count = 1000
    for _ in range(6):
        count = max(1, round(count * time_us / (min(timeit.repeat(make_call(count), number=5, repeat=5)) / 5 * 1e6)))
    return make_call(count)


def delayed():
    rows, within = [], 0
    for kind, make_call in kernels_by_size().items():
        row = {f"after {HOST_DELAY_US} us of Python": kind}
        for time_us in KERNEL_TIMES_US:
            call = sized_to(time_us, make_call)
            bare, late = kbench.measure_all({"bare": call, "late": after_host_delay(call)}).values()
            error_us = late.kernel_time_us - bare.wall_time_us
            is_within = abs(error_us) <= 0.03 * bare.wall_time_us + 1
            within += is_within
            row[time_text(time_us, 1)] = f"{late.kernel_time_us:.1f} for {bare.wall_time_us:.1f}"
            row[time_text(time_us, 1)] += "" if is_within else " (missed)"
        rows.append(row)
    print(table(rows, markdown=True))
    print(f"\n{within} of {len(rows) * len(KERNEL_TIMES_US)} read within 3% + 1 us of the bare call's wall time.\n")


def nested():
    matrix = torch.randn(128, 128)
    calls = {"128 x 128 matmul": lambda: matrix @ matrix}
    for width, steps, batch in ((32, 50, 1), (128, 30, 8), (8, 200, 2)):
        gru, sequence = torch.nn.GRU(width, width), torch.randn(steps, batch, width)
        calls[f"GRU of width {width}, {steps} steps"] = functools.partial(gru, sequence)
    rows = []
    for name, call in calls.items():
        functions = {name: call, f"the same after {HOST_DELAY_US} us of Python": after_host_delay(call)}
        results = kbench.measure_all(functions)
        for label, result in results.items():
            peer_s = Timer("f()", globals={"f": functions[label]}).blocked_autorange().median
            rows.append(
                {
                    "call": label,
                    "torch.utils.benchmark": time_text(peer_s * 1e6),
                    "wall time": time_text(result.wall_time_us),
                    "Kineto, raw": time_text(result.metrics["kernel_time_raw_us"]),
                    "kernel time": time_text(result.kernel_time_us),
                    "over the bare call's wall time": f"{result.kernel_time_us / results[name].wall_time_us:.3f}",
                }
            )
    print(table(rows, markdown=True), end="\n\n")


def cost():
    def timed_measure(call):
        start_s = time.perf_counter()
        return kbench.measure(call), time.perf_counter() - start_s

    matrix, vector, calls = torch.randn(128, 128), torch.ones(8), []
    times_s = [timed_measure(lambda: matrix @ matrix)[1] for _ in range(REPEATS)]
    print(f"A whole measure of a 128 x 128 matmul takes {median(times_s):.2f} s ({max(times_s):.2f} s at most).")

    def many_operators():
        for _ in range(50_000):
            vector.sin()

    result, elapsed_s = timed_measure(many_operators)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"A call of 50,000 operators ({time_text(result.wall_time_us)}, kernels {time_text(result.kernel_time_us)}) "
        f"takes {elapsed_s * 1e6 / result.wall_time_us:.0f} times its length; the process reaches {peak_mb:.0f} MB."
    )

    def five_seconds():
        calls.append(time.perf_counter())
        spin_in_python(4e6)
        while time.perf_counter() < calls[-1] + 5:
            product = large @ large
        return product

    large = torch.randn(1024, 1024)
    result, _ = timed_measure(five_seconds)
    print(f"A 5 s call (kernels {time_text(result.kernel_time_us)}) is called {len(calls)} times.\n")


PARTS = {part.__name__: part for part in (cost, ordinary, delayed, nested)}  # cost first, for its memory


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--loaded", is_flag=True, help="Keep another core busy with matrix products.")
def main(parts, loaded):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with contextlib.ExitStack() as stack:
        if loaded:
            program = "import torch\ntorch.set_num_threads(1)\na = torch.randn(1500, 1500)\nwhile True: a @ a"
            stack.callback(subprocess.Popen([sys.executable, "-c", program]).kill)
        for name in parts or PARTS:
            PARTS[name]()


if __name__ == "__main__":
    main()
