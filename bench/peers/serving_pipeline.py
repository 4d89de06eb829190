"""What the pipeline adds to a model that does nothing, and how it reads a model of known duration. On the CPU."""

import contextlib
import time
from unittest import mock

import torch

from kbench.models.spec import ModelSpec
from kbench.serving import benchmark, lanes
from kbench.serving.settings import PipelineSettings
from kbench.tables import table
from kbench.timing.devices.cpu import Cpu
from kbench.units import time_text

DURATION_MS = 20
SPIN_MS = 0.5


class Waiting(torch.nn.Module):
    """Like a real kernel, it leaves the interpreter free. It spins at the end, since a sleep runs late."""

    def forward(self, tensor):
        end_s = time.perf_counter() + DURATION_MS / 1e3
        time.sleep((DURATION_MS - SPIN_MS) / 1e3)
        while time.perf_counter() < end_s:
            pass
        return tensor


def nothing():
    return torch.nn.Identity(), torch.zeros(1, 8)


def known():
    return Waiting(), torch.zeros(1, 8)


@contextlib.contextmanager
def copy_threads():
    """The threads and hand-overs that a GPU gets, though with no CUDA call in them."""
    with (
        mock.patch.object(Cpu, "has_streams", True),
        mock.patch.object(lanes, "new_lane", lambda _: lanes.HostLane()),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        yield


def run(function, **settings):
    spec = ModelSpec(f"{__file__}:{function}")
    return benchmark.benchmark_pipeline(spec, PipelineSettings(device="cpu", **settings)).metrics


def overhead_rows():
    loads = {
        "closed loop, 1 worker": {"num_workers": 1, "concurrency": 1, "num_iters": 20_000},
        "closed loop, 4 workers, concurrency 1": {"num_workers": 4, "concurrency": 1, "num_iters": 20_000},
        "paced at 1,000/s": {"num_workers": 1, "rate_per_s": 1000, "num_iters": 2000},
    }
    for threads, context in (("", contextlib.nullcontext), (", with copy threads", copy_threads)):
        for name, settings in loads.items():
            with context():
                metrics = run("nothing", **settings)
            times_ms = {"median": metrics["latency_ms"], "mean": metrics["latency_mean_ms"]}
            times_ms["p99"] = metrics["latency_p99_ms"]
            if "rate_per_s" not in settings:
                times_ms["run / requests"] = metrics["duration_ms"] / metrics["requests"]
            yield {"a model that does nothing": name + threads} | {k: time_text(ms * 1e3) for k, ms in times_ms.items()}


def accuracy_rows():
    count, most_per_s = 100, 1e3 / DURATION_MS
    for name, settings, latency_ms, per_s in (
        ("closed loop, 1 worker", {"num_workers": 1}, DURATION_MS, most_per_s),
        ("closed loop, 4 workers", {"num_workers": 4}, DURATION_MS, 4 * most_per_s),
        ("1 worker, concurrency 2", {"num_workers": 1, "concurrency": 2}, DURATION_MS * (2 - 1 / count), most_per_s),
        ("paced at 40/s", {"rate_per_s": 40}, DURATION_MS, count / ((count - 1) / 40 + DURATION_MS / 1e3)),
        ("all at once, 1 worker", {"num_workers": 1, "all_at_once": True}, DURATION_MS * (count + 1) / 2, most_per_s),
    ):
        metrics = run("known", num_iters=count, **settings)
        yield {
            f"a model of {DURATION_MS} ms": name,
            "mean latency, off by": f"{100 * (metrics['latency_mean_ms'] / latency_ms - 1):+.2f}%",
            "throughput, off by": f"{100 * (metrics['samples_per_s'] / per_s - 1):+.2f}%",
        }


if __name__ == "__main__":
    for rows in (overhead_rows, accuracy_rows):
        print(table(list(rows()), markdown=True), end="\n\n")
