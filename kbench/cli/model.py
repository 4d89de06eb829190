"""`kbench model`."""

from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.model_options import model_options, take_model_spec
from kbench.cli.output import Output, output_options
from kbench.cli.timing_options import take_settings, timing_options, trace_lines
from kbench.cli.values import top_option
from kbench.report.kernels import kernel_table
from kbench.results.result import Result
from kbench.tables import paragraph
from kbench.units import metric_text, percent_text

_LAUNCH_BOUND_PCT, _PARTLY_LAUNCH_BOUND_PCT = 50, 20
_FACT_LINES = (
    {"samples_per_s": "samples", "peak_memory_bytes": "peak memory", "weight_bytes": "weights"},
    {"load_ms": "load", "first_call_ms": "first call", "compile_ms": "compile"},
    {"peak_gflop_s": "peak compute", "peak_bandwidth_gb_s": "peak bandwidth"},
)


@click.command()
@click.argument("name")
@model_options
@timing_options(budget_ms=2000)
@top_option
@output_options
def command(name: str, use_compile: bool, top: int, **given: Any) -> None:
    """Time the kernels of a model's forward pass.

    NAME is mlp, dlrm, resnet18, transformer, hf:ORG/MODEL, or your own file.py:function or
    package.module:function, which returns a module and its example inputs.
    """
    output, spec, settings = Output.take_from(given), take_model_spec(given, name), take_settings(given, "model")

    def measure() -> list[Result]:
        from kbench.models.benchmark import benchmark_model

        return [benchmark_model(spec, settings, use_compile)]

    def details(results: Sequence[Result]) -> list[str]:
        [result] = results
        lines = [_verdict(result), *(_facts(result, labels) for labels in _FACT_LINES)]
        kernels = [kernel_table(result, top, output.markdown)] if result.kernels else []
        return [paragraph(lines, output.markdown), *kernels, *trace_lines(settings.trace, results)]

    output.deliver(measure, details)


def _verdict(result: Result) -> str:
    if "overhead_pct" not in result.metrics:
        return ""
    overhead_pct = result.metrics["overhead_pct"]
    outside = f"{percent_text(overhead_pct)} of wall time is outside kernels"
    if overhead_pct < _PARTLY_LAUNCH_BOUND_PCT:
        return f"Not launch-bound: {outside}, so only faster kernels help."
    degree = "Launch-bound" if overhead_pct >= _LAUNCH_BOUND_PCT else "Partly launch-bound"
    return f"{degree}: {outside}. A larger batch helps, as may --compile, or --cuda-graph on a GPU."


def _facts(result: Result, labels: dict[str, str]) -> str:
    return " | ".join(
        f"{label} {metric_text(name, result.metrics[name])}" for name, label in labels.items() if name in result.metrics
    )
