"""`kbench model`."""

from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.model_options import model_options, parse_model_spec
from kbench.cli.output import Output, output_options, prints_to_stderr
from kbench.cli.timing_options import parse_timing, timing_options, trace_lines
from kbench.cli.values import top_option
from kbench.report.kernels import kernel_table
from kbench.report.results import render
from kbench.results.metrics import label_of, metric_text
from kbench.results.result import Result
from kbench.tables import paragraph
from kbench.units import percent_text

_LAUNCH_BOUND_PCT, _PARTLY_LAUNCH_BOUND_PCT = 50, 20
_FACT_LINES = (
    ("samples_per_s", "peak_memory_bytes", "weight_bytes"),
    ("load_ms", "first_call_ms", "compile_ms"),
    ("peak_gflop_s", "peak_bandwidth_gb_s"),
)


@click.command()
@click.argument("name")
@model_options
@timing_options(budget_ms=2000)
@top_option
@output_options
def command(use_compile: bool, top: int, **options: Any) -> None:
    """Time the kernels of a model's forward pass.

    NAME is mlp, dlrm, resnet18, transformer, hf:ORG/MODEL, or your own file.py:function or
    package.module:function, which returns a module and its example inputs.
    """
    output = Output.parse(options, [options["trace_url"]] if options["trace_url"] else [])
    spec, settings = parse_model_spec(options), parse_timing(options, "model")
    from kbench.families.run import run_family
    from kbench.models.family import ModelFamily

    with prints_to_stderr():
        [result] = run_family(ModelFamily(spec, settings, use_compile))
    facts = paragraph([_verdict(result), *(_facts(result, names) for names in _FACT_LINES)], output.markdown)
    kernels = [kernel_table(result, top, output.markdown)] if result.kernels else []
    output.publish(
        [result], [render([result], output.markdown), facts, *kernels, *trace_lines(settings.trace, [result])]
    )


def _verdict(result: Result) -> str:
    if "overhead_pct" not in result.metrics:
        return ""
    overhead_pct = result.metrics["overhead_pct"]
    outside = f"{percent_text(overhead_pct)} of wall time is outside kernels"
    if overhead_pct < _PARTLY_LAUNCH_BOUND_PCT:
        return f"Not launch-bound: {outside}, so only faster kernels help."
    degree = "Launch-bound" if overhead_pct >= _LAUNCH_BOUND_PCT else "Partly launch-bound"
    return f"{degree}: {outside}. A larger batch helps, as may --compile, or --cuda-graph on a GPU."


def _facts(result: Result, names: Sequence[str]) -> str:
    metrics = result.metrics
    return " | ".join(f"{label_of(name)} {metric_text(name, metrics[name])}" for name in names if name in metrics)
