"""`kbench llm`: one general command, and llmperf's five tests as presets over it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.llm_options import (
    ABOVE_ZERO,
    arrival_options,
    benchmark_of,
    concurrency_option,
    dataset_option,
    output_tokens_option,
    prompt_file_option,
    prompt_words_option,
    request_options,
    total_requests_option,
)
from kbench.cli.output import Output
from kbench.cli.values import POSITIVE, choice, flag_of, option_group, was_given
from kbench.errors import BadInputError
from kbench.imports import require_extra
from kbench.llm.address import PROTOCOLS
from kbench.llm.prompts import DEFAULT_OUTPUT_TOKENS
from kbench.report.llm import llm_text
from kbench.results.result import Result

_ENGINE_OF = {"api_base": "openai", "http_server": "triton", "grpc_server": "triton"}
_OR_DATASET = f"Most tokens in a reply.  [default: the dataset's, or {DEFAULT_OUTPUT_TOKENS}]"

_engine_options = option_group(
    click.argument("engine", type=choice(PROTOCOLS)),
    click.option("--api-base", default="http://localhost:8000/v1", help="For openai."),
    click.option("--http-server", default="http://localhost:8000", help="For triton."),
    click.option("--grpc-server", default="localhost:8001", help="For triton."),
)
_one_at_a_time_options = option_group(
    _engine_options,
    prompt_file_option,
    prompt_words_option,
    click.option("--iterations", "total_requests", type=POSITIVE, default=10, help="Requests to measure."),
    request_options(warmup_requests=1),
)
_rate_options = option_group(
    _engine_options,
    click.option("--qps", type=ABOVE_ZERO, default=4, help="Requests in every --t seconds."),
    click.option("--t", "period_s", type=ABOVE_ZERO, default=1, help="The seconds over which --qps is spread."),
    total_requests_option(5000),
    click.option("--iterations", "repeats", type=POSITIVE, default=1, help="Times to do the whole run."),
    concurrency_option("Most requests in flight."),
    arrival_options,
)


@click.group()
def command() -> None:
    """Measure an LLM server: time to first token, time per token and throughput."""


@command.command()
@click.option("--url", required=True, help="Such as http://127.0.0.1:8000, or grpc://127.0.0.1:8001.")
@click.option("--engine", type=choice(PROTOCOLS), default="openai", help="The kind of server.")
@concurrency_option("Requests in flight; with --qps, the most.  [default: 1; with --qps, no cap]")
@click.option("--qps", type=ABOVE_ZERO, help="Send this many requests a second, whatever comes back.")
@total_requests_option(100)
@arrival_options
@prompt_file_option
@dataset_option()
@prompt_words_option
@output_tokens_option(None, _OR_DATASET)
@request_options()
def run(**given: Any) -> None:
    """Any load, by concurrency or by rate."""
    _run(given)


@command.command()
@_one_at_a_time_options
@output_tokens_option(1)
def ttft(**given: Any) -> None:
    """Time to first token, one request at a time."""
    _run_preset(given)


@command.command()
@_one_at_a_time_options
@output_tokens_option(DEFAULT_OUTPUT_TOKENS)
def tpot(**given: Any) -> None:
    """Time per output token, one request at a time."""
    _run_preset(given, prefers_grpc=True)


@command.command()
@_rate_options
@prompt_file_option
@prompt_words_option
@output_tokens_option(DEFAULT_OUTPUT_TOKENS)
@request_options()
def rate_throughput(**given: Any) -> None:
    """Throughput at a set rate, with one prompt."""
    _run_preset(given)


@command.command()
@_rate_options
@dataset_option(required=True)
@output_tokens_option(None, "Most tokens in a reply.  [default: the dataset's]")
@request_options()
def rate_sampled_throughput(**given: Any) -> None:
    """Throughput at a set rate, with a dataset's prompts and lengths."""
    _run_preset(given)


@command.command()
@_rate_options
@dataset_option(required=True)
@output_tokens_option(2048)
@request_options(temperature=1, top_k=15)
def rate_sampled_output_throughput(**given: Any) -> None:
    """The same, but the model says when to stop.

    The openai engine sends --top-k only if it is given.
    """
    if given["engine"] == "openai" and not was_given("top_k"):
        given["top_k"] = None  # OpenAI's API has no such field, and strict servers refuse it
    _run_preset(given, prefers_grpc=True, expects_full_length=False)


def _run_preset(given: dict[str, Any], prefers_grpc: bool = False, expects_full_length: bool = True) -> None:
    for name, engine in _ENGINE_OF.items():
        if was_given(name) and engine != given["engine"]:
            raise BadInputError(f"{flag_of(name)} is for the {engine} engine, not for {given['engine']}")
    if "qps" in given:
        given["qps"] /= given["period_s"]
    if given["engine"] == "openai":
        given["url"] = given["api_base"]
    elif _uses_grpc(given["protocol"], prefers_grpc):
        given |= {"url": given["grpc_server"], "protocol": "grpc"}
    else:
        given["url"] = given["http_server"]
    _run(given, expects_full_length)


def _uses_grpc(protocol: str | None, prefers_grpc: bool) -> bool:
    """As llmperf does, unless only one address was given: the other's default may well be a different server."""
    if was_given("http_server") == was_given("grpc_server"):
        return protocol == "grpc" if protocol else prefers_grpc
    if protocol and (protocol == "grpc") != was_given("grpc_server"):
        raise BadInputError(f"--protocol {protocol} needs {'--grpc-server' if protocol == 'grpc' else '--http-server'}")
    return was_given("grpc_server")


def _run(given: dict[str, Any], expects_full_length: bool = True) -> None:
    inputs = [Path(given[name]) for name in ("dataset", "prompt_file") if given.get(name)]
    output, benchmark = Output.take_from(given, inputs), benchmark_of(given, expects_full_length)
    require_extra("serving", "uvloop", "grpc" if benchmark.address.protocol == "grpc" else "aiohttp")
    results: list[Result] = []

    def measure() -> list[Result]:
        from kbench.llm.benchmark import benchmark_llm

        results.extend(benchmark_llm(benchmark, given.get("repeats", 1)))
        return results

    try:
        output.deliver(measure, lambda runs: [llm_text(run, output.markdown) for run in runs], with_table=False)
    except click.exceptions.Exit:
        if not _was_interrupted(results):
            raise
    if _was_interrupted(results):
        raise click.Abort


def _was_interrupted(results: Sequence[Result]) -> bool:
    return results[-1].method.stopped_by == "interrupt"
