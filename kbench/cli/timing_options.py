"""The options that every kernel benchmark shares."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.values import Decorator, Finite, choice, options, was_given
from kbench.errors import BadInputError
from kbench.files import PathLike, check_writable
from kbench.results.result import Result
from kbench.timing.settings import MAX_ITERS, MAX_THREADS, Settings

_DEFAULT_TRACE_URL = "traces/{name}-{time}-{ospid}.json"

device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
threads_option = click.option("--threads", type=click.IntRange(1, MAX_THREADS), default=1, help="CPU threads.")


def timing_options(budget_ms: float = Settings.budget_ms) -> Decorator:
    return options(
        device_option,
        threads_option,
        click.option("--warmup-ms", type=Finite(min=0), help="Warm up this long.  [default: 100, then until steady]"),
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


def take_settings(given: dict[str, Any], name: str) -> Settings:
    """Removes the timing options from `given`."""
    flush_mb, cache = given.pop("flush_gpu_cache_size_mb"), given.pop("cache")
    if flush_mb and cache == "warm" and was_given("cache"):
        raise BadInputError("--flush-gpu-cache-size-mb makes the cache cold, so it cannot go with --cache warm")
    profile = not given.pop("no_profile")
    export_trace, trace_url = given.pop("export_trace"), given.pop("trace_url")
    if (export_trace or trace_url) and not profile:
        raise BadInputError("--export-trace needs the profiler, which --no-profile turns off")
    return Settings(
        **{
            key: given.pop(key)
            for key in ("device", "threads", "warmup_ms", "warmup_runs", "iters", "budget_ms", "cuda_graph")
        },
        cache="cold" if flush_mb else cache,
        flush_bytes=flush_mb << 20 if flush_mb else None,
        profile=profile,
        names_flags=True,
        trace=trace_path(trace_url, name) if export_trace or trace_url else None,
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
