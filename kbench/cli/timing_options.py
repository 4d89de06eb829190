"""The options that every kernel benchmark shares."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import click

from kbench.cli.values import Decorator, Finite, Options, choice, option_group, was_given
from kbench.errors import BadInputError
from kbench.files import PathLike, check_writable
from kbench.results.result import Result
from kbench.timing.settings import MAX_ITERS, MAX_THREADS, Settings

_DEFAULT_TRACE_URL = "traces/{name}-{time}-{ospid}.json"

device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
threads_option = click.option("--threads", type=click.IntRange(1, MAX_THREADS), default=1, help="CPU threads.")


def timing_options(budget_ms: float = Settings.budget_ms, warmup_ms: float | None = None) -> Decorator:
    usual_warmup = warmup_ms or "100, then until steady"
    return option_group(
        device_option,
        threads_option,
        click.option("--warmup-ms", type=Finite(min=0), help=f"Warm up this long.  [default: {usual_warmup}]"),
        click.option("--warmup-runs", type=click.IntRange(0, MAX_ITERS), help="Warm up by calls; --warmup-ms wins."),
        click.option("--iters", type=click.IntRange(1, MAX_ITERS), help="Calls to time.  [default: until within 1%]"),
        click.option("--budget-ms", type=Finite(min=0), default=budget_ms, help="Time to spend on getting within 1%."),
        click.option(
            "--cache", type=choice(["warm", "cold"]), default="warm", help="cold flushes it before each call."
        ),
        click.option(
            "--flush-gpu-cache-size-mb", type=click.IntRange(min=0), help="--cache cold, with a flush of this size."
        ),
        click.option("--cuda-graph", is_flag=True, help="Time replays of a CUDA graph."),
        click.option("--no-profile", is_flag=True, help="Wall time only, for running under nsys or ncu."),
        click.option("--export-trace", is_flag=True, help="Write a Chrome trace under ./traces."),
        click.option(
            "--trace-url", metavar="PATH", help="Write it here; may hold {name}, {time}, {ospid}, {tbe_type}, {phase}."
        ),
    )


def parse_timing(options: Options, name: str) -> Settings:
    """`name` is the command's, for the name of its trace."""
    flush_mb, trace_url, profile = options["flush_gpu_cache_size_mb"], options["trace_url"], not options["no_profile"]
    if flush_mb and options["cache"] == "warm" and was_given("cache"):
        raise BadInputError("--flush-gpu-cache-size-mb makes the cache cold, so it cannot go with --cache warm")
    exports_trace = options["export_trace"] or trace_url
    if exports_trace and not profile:
        raise BadInputError("--export-trace needs the profiler, which --no-profile turns off")
    unchanged = ("device", "threads", "warmup_ms", "warmup_runs", "iters", "budget_ms", "cuda_graph")
    return Settings(
        **{key: options[key] for key in unchanged},
        cache="cold" if flush_mb else options["cache"],
        flush_bytes=flush_mb << 20 if flush_mb else None,
        profile=profile,
        names_flags=True,
        trace=trace_path(trace_url, name) if exports_trace else None,
    )


def trace_path(trace_url: str | None, name: str, switch: str = "--export-trace") -> Path:
    option = "--trace-url" if trace_url else switch
    fields = {
        "name": name,
        "time": time.strftime("%Y%m%d-%H%M%S"),
        "ospid": os.getpid(),
        "tbe_type": "split",
        "phase": "fwd",
    }
    try:
        path = (trace_url or _DEFAULT_TRACE_URL).format(**fields)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadInputError(f"{option}: in braces it takes only {', '.join(fields)}") from error
    check_writable(path, option)
    return Path(path)


def trace_lines(trace: PathLike | None, results: Sequence[Result]) -> list[str]:
    written = trace and not all(result.is_incomplete for result in results)
    return [f"trace  {trace}  (open it at ui.perfetto.dev)"] if written else []
