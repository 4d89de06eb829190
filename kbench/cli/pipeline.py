"""`kbench pipeline`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from kbench.cli.model_options import model_options, parse_model_spec
from kbench.cli.output import Output, check_output_path, output_options, prints_to_stderr
from kbench.cli.timing_options import device_option, threads_option, trace_lines, trace_path
from kbench.cli.values import Finite, Options, choice, top_option, was_given
from kbench.errors import BadInputError
from kbench.llm.arrivals import ARRIVALS
from kbench.report.pipeline import pipeline_sections
from kbench.serving.csv_log import append_row, check_appendable
from kbench.serving.settings import MAX_REQUESTS, MAX_WORKERS, PipelineSettings

_REQUESTS = click.IntRange(1, MAX_REQUESTS)


@click.command()
@click.argument("name", metavar="[MODEL]", default="resnet18")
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
@click.option("--rate", "rate_per_s", type=Finite(min=0.001), help="Or send this many requests per second.")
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
def command(top: int, output_file: Path | None, **options: Any) -> None:
    """Time requests through a queue, the copies to and from the device, and a model.

    MODEL is any name that `kbench model` takes; by default resnet18.
    """
    spec, settings = parse_model_spec(options), _parse_load(options)
    output = Output.parse(options, [path for path in (output_file, settings.trace) if path])
    if output_file:
        check_appendable(output_file)
        if settings.trace:
            check_output_path(str(settings.trace), "--trace-url", [output_file])
    from kbench.families.run import run_family
    from kbench.serving.family import PipelineFamily

    with prints_to_stderr():
        [result] = run_family(PipelineFamily(spec, settings))
    try:
        sections = [*pipeline_sections(result, top, output.markdown), *trace_lines(settings.trace, [result])]
        output.publish([result], sections)
    finally:  # the figures stand even where the trace or the JSON could not be written
        if output_file:
            append_row(output_file, result)


def _parse_load(options: Options) -> PipelineSettings:
    _check_one_load(options)
    profile, trace_url, num_iters = options["profile"], options["trace_url"], options["num_iters"]
    if trace_url and not profile and was_given("profile"):
        raise BadInputError("--trace-url needs the profiler, which --no-profile turns off")
    if options["concurrency"] and not was_given("num_iters"):
        num_iters = max(num_iters, options["concurrency"])
    trace = trace_path(trace_url, "pipeline", "--profile") if profile or trace_url else None
    chosen = {**options, "num_iters": num_iters, "trace": trace}
    return PipelineSettings(**{field.name: chosen[field.name] for field in dataclasses.fields(PipelineSettings)})


def _check_one_load(options: Options) -> None:
    flags = {"concurrency": "--concurrency", "rate_per_s": "--rate", "all_at_once": "--all-at-once"}
    if len(chosen := [flag for name, flag in flags.items() if options[name]]) > 1:
        raise BadInputError(f"{' and '.join(chosen)} are different kinds of load; give one")
    if was_given("arrivals") and not options["rate_per_s"]:
        raise BadInputError("--arrivals shapes the gaps of --rate; give that too")
