"""Ways to time a GPU's work that owe nothing to Kineto. Each uses the current GPU."""

import importlib.util
from collections.abc import Callable

import torch

from kbench.results.statistics import median
from kbench.timing.devices.device import OtherClock
from kbench.torch_private import spin_gpu

_HEAD_START_CYCLES = 1_000_000  # about half a millisecond, in which the host queues a launch
_GRAPH_CALLS = 20
_GRAPH_REPLAYS = 15


def other_clocks() -> list[OtherClock]:
    # The first also counts the gap between a graph's nodes, and the second the two events round each launch.
    clocks = [OtherClock("graph events", graph_time_us, most_extra_us=3)]
    if importlib.util.find_spec("triton"):
        clocks.append(OtherClock("do_bench", do_bench_time_us, most_extra_us=8))
    return clocks


def queued_time_us(work: Callable[[], object]) -> float:
    """Between two events. They wait behind a spin kernel, so the host's time to launch `work` does not count."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    spin_gpu(_HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def graph_time_us(work: Callable[[], object]) -> float:
    work()  # lazy set-up cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        for _ in range(_GRAPH_CALLS):
            work()
    return median([queued_time_us(graph.replay) for _ in range(_GRAPH_REPLAYS)]) / _GRAPH_CALLS


def do_bench_time_us(work: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return do_bench(work, return_mode="median") * 1e3
