"""The figures for `kbench ops` in docs/performance.md.

python bench/peers/ops.py right [NAME ...]   eager against itself and torch.compile; all names take many minutes
python bench/peers/ops.py shift              how far the check moves a kernel time
python bench/peers/ops.py replay             a trace of ResNet-18 against its operators' replays
python bench/peers/ops.py speed              a table of 20 points, and one candidate file
"""

import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from ops_problems import PROBLEMS, write_problem

import kbench
from kbench.families.run import run_family
from kbench.models.resnet import resnet18
from kbench.ops.family import OpsFamily
from kbench.ops.job import BUILT_IN, OpsJob
from kbench.ops.load import sources_of
from kbench.timing.settings import Settings

SMALL = {
    "gemm": {"m": 24, "n": 96, "k": 768},
    "attention": {"heads": 2, "length": 128},
    "softmax": {"rows": 8, "dim": 32000},
    "conv2d": {"channels": 8},
    "cross_entropy": {"rows": 8, "classes": 32000},
}


def right(*names):
    timing = Settings(warmup_runs=1, iters=48, threads=1, profile=False)
    for name in names or (*BUILT_IN, *(f"{name}.py" for name in PROBLEMS)):
        with tempfile.TemporaryDirectory() as folder:
            if name in BUILT_IN:
                overrides = SMALL.get(name, {"rows": 32, "dim": 4096}) | {"dtype": ["fp32", "bf16", "fp16"]}
                job = OpsJob(target=name, timing=timing, mode="both", overrides=overrides)
            else:
                path = write_problem(Path(folder), Path(name).stem)
                mode = "forward" if name == "argmax.py" else "both"
                job = OpsJob(target=str(path), timing=timing, mode=mode, with_compile=True)
            results = run_family(OpsFamily([with_itself(source) for source in sources_of(job)], job))
        rows = [result for result in results if result.params["candidate"] != "reference"]
        print(f"{name}: {sum(not row.error for row in rows)} of {len(rows)} pass", flush=True)
        for result in results:
            if result.error:
                print(f"  {result.params}: {result.error}", flush=True)


def with_itself(source):
    plain = source.problem_at

    def problem_at(point, device):
        problem = plain(point, device)
        return dataclasses.replace(problem, candidates={"itself": problem.reference})

    source.problem_at = problem_at
    return source


def shift(pairs=25):
    """Outside load only lengthens calls, and comes and goes between the two of a pair. So quartiles are compared."""
    kernels = {
        "matmul": (torch.mm, [(136, 136), (136, 136)]),
        "softmax": (lambda x: x.softmax(-1), [(112, 1024)]),
        "add": (torch.add, [(384, 1024), (384, 1024)]),
    }
    for name, (fn, shapes) in kernels.items():
        times_us = [plain_and_checked_us(fn, shapes) for _ in range(int(pairs))]
        plain_us, checked_us = (statistics.quantiles(side_us) for side_us in zip(*times_us, strict=True))
        lower, middle, _ = (checked / plain - 1 for plain, checked in zip(plain_us, checked_us, strict=True))
        print(f"{name}: {plain_us[0]:.0f} us, moved by {lower:+.1%} at the lower quartile, {middle:+.1%} at the median")


def plain_and_checked_us(fn, shapes):
    def inputs():
        return tuple(torch.randn(shape) for shape in shapes)

    table = kbench.benchmark(lambda: kbench.Problem(inputs=inputs, reference=fn, candidates={"same": fn}))
    plain = kbench.measure(fn, inputs=[inputs() for _ in range(8)], threads=1, warmup_ms=25, budget_ms=100)
    return plain.kernel_time_us, table(threads=1)[1].kernel_time_us


def speed():
    @kbench.benchmark(rows=range(80, 130, 5), dtype=[torch.float32, torch.bfloat16])
    def softmax(rows, dtype):
        def eager(x):
            return x.softmax(-1)

        def inputs():
            return torch.randn(rows, 1024, dtype=dtype)

        return kbench.Problem(inputs=inputs, reference=eager, candidates=dict.fromkeys("abc", eager))

    start_s = time.perf_counter()
    results = softmax(threads=1)
    call_us = statistics.median(result.kernel_time_us for result in results)
    interval_pct = statistics.median(result.metrics["kernel_time_interval_pct"] for result in results)
    print(f"{len(results)} rows of {call_us:.0f} us ± {interval_pct:.1f}%: {time.perf_counter() - start_s:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        problem, candidate = write_problem(Path(folder), "matmul"), Path(folder, "mine.py")
        candidate.write_text(problem.read_text().replace("class Model(", "class ModelNew("))
        lines = (["-c", "import torch"], ["-m", "kbench", "ops", problem, "--candidate", candidate])
        runs_s = [[elapsed_s(line) for line in lines] for _ in range(3)]
    import_s, command_s = map(statistics.median, zip(*runs_s, strict=True))
    print(f"one candidate file: {command_s:.2f} s, {command_s / import_s:.1f} times import torch ({import_s:.2f} s)")


def replay():
    torch.set_num_threads(1)
    model = resnet18().eval()
    for batch_size in (1, 8) * 3:
        images = torch.randn(batch_size, 3, 224, 224)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model(images)
            with torch.profiler.profile(record_shapes=True) as profiler:
                for _ in range(16 // batch_size):
                    model(images)
            profiler.export_chrome_trace(trace := f"{folder}/trace.json")
            command = [sys.executable, "-m", "kbench", "ops", "--from-trace", trace, "--json", f"{folder}/replay.json"]
            subprocess.run(command, check=True, capture_output=True)
            rows = [result.metrics for result in kbench.read_results(f"{folder}/replay.json")]
        recorded_us, replayed_us = (
            sum(row[time_us] * row["recorded_calls"] for row in rows)
            for time_us in ("recorded_time_us", "kernel_time_us")
        )
        print(f"batch {batch_size}: {len(rows)} operators replay in {replayed_us / recorded_us:.3f} of their time")


def elapsed_s(arguments):
    start_s = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_s


if __name__ == "__main__":
    {"right": right, "shift": shift, "speed": speed, "replay": replay}[sys.argv[1]](*sys.argv[2:])
