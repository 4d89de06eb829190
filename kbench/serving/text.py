"""A pipeline result as text."""

import msgspec

from kbench.report.kernels import kernel_table
from kbench.report.results import render
from kbench.results.metrics import metric_text
from kbench.results.result import Result
from kbench.tables import table

_HEADLINES = (
    *("requests", "samples_per_s", "requests_per_s", "gpu_utilisation_pct", "copy_overlap_pct"),
    *("load_ms", "compile_ms", "warmup_latency_ms"),
)
_STAGES = ("latency", "queue", "host_to_device", "compute", "device_to_host")
_COLUMNS = {"mean": "_mean_ms", "median": "_ms", "p90": "_p90_ms", "p99": "_p99_ms", "max": "_max_ms"}


def pipeline_sections(result: Result, top: int, markdown: bool) -> list[str]:
    metrics = result.metrics
    headlines = msgspec.structs.replace(result, metrics={name: metrics[name] for name in _HEADLINES if name in metrics})
    rows = [
        {"stage": stage.replace("_", " ")}
        | {title: metric_text(end, metrics[stage + end]) for title, end in _COLUMNS.items() if stage + end in metrics}
        for stage in _STAGES
        if f"{stage}_ms" in metrics
    ]
    kernels = [kernel_table(result, top, markdown)] if result.kernels else []
    return [render([headlines], markdown), table(rows, markdown), *kernels]
