"""A pipeline result as text."""

import msgspec

from kbench.report.kernels import kernel_table
from kbench.report.request_times import time_table
from kbench.report.results import render
from kbench.results.metrics import label_of
from kbench.results.result import Result

_HEADLINES = (
    *("requests", "samples_per_s", "requests_per_s", "gpu_utilisation_pct", "copy_overlap_pct"),
    *("load_ms", "compile_ms", "warmup_latency_ms"),
)
_STAGES = ("latency_ms", "queue_ms", "host_to_device_ms", "compute_ms", "device_to_host_ms")
_STATISTICS = ("mean", "median", "p90", "p99", "max")


def pipeline_sections(result: Result, top: int, markdown: bool) -> list[str]:
    metrics = result.metrics
    headlines = msgspec.structs.replace(result, metrics={name: metrics[name] for name in _HEADLINES if name in metrics})
    stages = time_table(result, "stage", {name: label_of(name) for name in _STAGES}, _STATISTICS, markdown)
    kernels = [kernel_table(result, top, markdown)] if result.kernels else []
    return [render([headlines], markdown), stages, *kernels]
