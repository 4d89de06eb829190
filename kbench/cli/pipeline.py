"""`kbench pipeline`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.model_options import model_options, take_model_spec
from kbench.cli.output import Output, check_output_path, output_options
from kbench.cli.timing_options import device_option, threads_option, trace_lines, trace_path
from kbench.cli.values import Finite, choice, top_option, was_given
from kbench.errors import BadInputError
from kbench.llm.arrivals import ARRIVALS
from kbench.results.result import Result
from kbench.serving.csv_log import append_row, check_appendable
from kbench.serving.settings import MAX_REQUESTS, MAX_WORKERS, PipelineSettings
from kbench.serving.text import pipeline_sections

_REQUESTS = click.IntRange(1, MAX_REQUESTS)


@click.command()
@click.argument("model", default="resnet18")
@model_options
@click.option("--num-iters", type=_REQUESTS, default=PipelineSettings.num_iters, help="Requests to time.")
@click.option(
    "--num-workers",
    type=click.IntRange(1, MAX_WORKERS),
    help="Prediction threads.  [default: 4, or as many as the CPU has room for]",
)
@click.option(
    "--concurrency", type=_REQUESTS, help="Keep this many requests in flight.  [default: enough for every stage]"
)
@click.option("--rate", "rate_per_s", type=Finite(min=0.001), help="Or send this many requests a second.")
@click.option("--arrivals", type=choice(ARRIVALS), default=PipelineSettings.arrivals, help="Gaps under --rate.")
@click.option("--all-at-once", is_flag=True, help="Or queue every request at the start.")
@click.option(
    "--warmup-ms", type=Finite(min=0), default=PipelineSettings.warmup_ms, help="Load to apply before timing."
)
@device_option
@threads_option
@click.option("--profile/--no-profile", help="Then trace more requests, under ./traces, and list their kernels.")
@click.option("--trace-url", metavar="PATH", help="Write that trace here; may hold {name}, {time}, {ospid}.")
@top_option
@click.option("--output-file", type=click.Path(path_type=Path), help="Append a row to this CSV file.")
@output_options
def command(model: str, profile: bool, trace_url: str | None, top: int, output_file: Path | None, **given: Any) -> None:
    """Time requests through a queue, the copies to and from the device, and a model.

    MODEL is any name that `kbench model` takes; by default resnet18.
    """
    _check_one_load(given)
    if trace_url and not profile and was_given("profile"):
        raise BadInputError("--trace-url needs the profiler, which --no-profile turns off")
    trace_file = trace_path(trace_url, "pipeline", "--profile") if profile or trace_url else None
    output = Output.take_from(given, [path for path in (output_file, trace_file) if path])
    if output_file:
        check_appendable(output_file)
        if trace_file:
            check_output_path(str(trace_file), "--trace-url", [output_file])
    if given["concurrency"] and not was_given("num_iters"):
        given["num_iters"] = max(given["num_iters"], given["concurrency"])
    spec = take_model_spec(given, model)
    settings = PipelineSettings(**given, trace=trace_file)
    measured: list[Result] = []

    def measure() -> list[Result]:
        from kbench.serving.benchmark import benchmark_pipeline

        measured.append(benchmark_pipeline(spec, settings))
        return measured

    def details(results: Sequence[Result]) -> list[str]:
        trace = trace_lines(settings.trace, results)
        return [*pipeline_sections(results[0], top, output.markdown), *trace]

    output.deliver(measure, details, with_table=False)
    if output_file:
        append_row(output_file, measured[0])


def _check_one_load(given: dict[str, Any]) -> None:
    flags = {"concurrency": "--concurrency", "rate_per_s": "--rate", "all_at_once": "--all-at-once"}
    if len(chosen := [flag for name, flag in flags.items() if given[name]]) > 1:
        raise BadInputError(f"{' and '.join(chosen)} are different kinds of load; give one")
    if was_given("arrivals") and not given["rate_per_s"]:
        raise BadInputError("--arrivals shapes the gaps of --rate; give that too")
