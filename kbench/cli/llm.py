"""`kbench llm`: one general command, and llmperf's five tests as presets over it."""

from typing import Any

import click

from kbench.cli.llm_options import (
    ABOVE_ZERO,
    arrival_options,
    concurrency_option,
    dataset_option,
    output_tokens_option,
    parse_llm_settings,
    prompt_file_option,
    prompt_words_option,
    request_options,
    total_requests_option,
)
from kbench.cli.output import Output, prints_to_stderr
from kbench.cli.values import POSITIVE, Options, choice, flag_of, option_group, was_given
from kbench.errors import BadInputError
from kbench.imports import require_extra
from kbench.llm.address import PROTOCOLS
from kbench.llm.prompts import DEFAULT_OUTPUT_TOKENS
from kbench.report.llm import llm_text

_ENGINE_OF = {"api_base": "openai", "http_server": "triton", "grpc_server": "triton"}
_OR_DATASET = f"Most tokens in a reply.  [default: the dataset's, or {DEFAULT_OUTPUT_TOKENS}]"

_engine_options = option_group(
    click.argument("engine", type=choice(PROTOCOLS)),
    click.option("--api-base", default="http://localhost:8000/v1", help="The server's address, for openai."),
    click.option("--http-server", default="http://localhost:8000", help="The HTTP address, for triton."),
    click.option("--grpc-server", default="localhost:8001", help="The gRPC address, for triton."),
)
_one_at_a_time_options = option_group(
    _engine_options,
    prompt_file_option,
    prompt_words_option,
    click.option("--iterations", "total_requests", type=POSITIVE, default=10, help="Requests to measure."),
    request_options(warmups=1),
)
_rate_options = option_group(
    _engine_options,
    click.option("--qps", type=ABOVE_ZERO, default=4, help="Requests per period of --t seconds."),
    click.option("--t", "period_s", type=ABOVE_ZERO, default=1, help="The period of --qps, in seconds."),
    total_requests_option(5000),
    click.option("--iterations", "repeats", type=POSITIVE, default=1, help="How many times to repeat the whole run."),
    concurrency_option("Most requests in flight."),
    arrival_options,
)


@click.group()
def command() -> None:
    """Measure an LLM server: time to first token, time per token and throughput."""


@command.command()
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:8000, or grpc://127.0.0.1:8001.")
@click.option("--engine", type=choice(PROTOCOLS), default="openai", help="The kind of server.")
@concurrency_option("Requests to keep in flight. With --qps, a cap on them.  [default: 1; with --qps, no cap]")
@click.option("--qps", type=ABOVE_ZERO, help="Send this many requests per second, without waiting for replies.")
@total_requests_option(100)
@arrival_options
@prompt_file_option
@dataset_option()
@prompt_words_option
@output_tokens_option(None, _OR_DATASET)
@request_options()
def run(**options: Any) -> None:
    """Measure at a set concurrency or a set request rate."""
    _run(options)


@command.command()
@_one_at_a_time_options
@output_tokens_option(1)
def ttft(**options: Any) -> None:
    """Time to first token, one request at a time."""
    _run_preset(options)


@command.command()
@_one_at_a_time_options
@output_tokens_option(DEFAULT_OUTPUT_TOKENS)
def tpot(**options: Any) -> None:
    """Time per output token, one request at a time."""
    _run_preset(options, prefers_grpc=True)


@command.command()
@_rate_options
@prompt_file_option
@prompt_words_option
@output_tokens_option(DEFAULT_OUTPUT_TOKENS)
@request_options()
def rate_throughput(**options: Any) -> None:
    """Throughput at a set rate, with one prompt."""
    _run_preset(options)


@command.command()
@_rate_options
@dataset_option(required=True)
@output_tokens_option(None, "Most tokens in a reply.  [default: the dataset's]")
@request_options()
def rate_sampled_throughput(**options: Any) -> None:
    """Throughput at a set rate, with a dataset's prompts and lengths."""
    _run_preset(options)


@command.command()
@_rate_options
@dataset_option(required=True)
@output_tokens_option(2048)
@request_options(temperature=1, top_k=15)
def rate_sampled_output_throughput(**options: Any) -> None:
    """Throughput at a set rate, where the model decides each reply's length.

    The openai engine sends --top-k only if it is given.
    """
    # OpenAI's API has no such field, and strict servers refuse it.
    top_k = options["top_k"] if options["engine"] != "openai" or was_given("top_k") else None
    _run_preset({**options, "top_k": top_k}, prefers_grpc=True, expects_full_length=False)


def _run_preset(options: Options, prefers_grpc: bool = False, expects_full_length: bool = True) -> None:
    """Translate llmperf's options into those of `kbench llm run`, and run that."""
    server = _preset_server(options, prefers_grpc)
    rate = {"qps": options["qps"] / options["period_s"]} if "qps" in options else {}
    _run({**options, **server, **rate}, expects_full_length)


def _preset_server(options: Options, prefers_grpc: bool) -> Options:
    for name, engine in _ENGINE_OF.items():
        if was_given(name) and engine != options["engine"]:
            raise BadInputError(f"{flag_of(name)} is for the {engine} engine, not for {options['engine']}")
    if options["engine"] == "openai":
        return {"url": options["api_base"]}
    if _uses_grpc(options["protocol"], prefers_grpc):
        return {"url": options["grpc_server"], "protocol": "grpc"}
    return {"url": options["http_server"]}


def _uses_grpc(protocol: str | None, prefers_grpc: bool) -> bool:
    """If only one address was given, use it: the other one's default may belong to a different server."""
    if was_given("http_server") == was_given("grpc_server"):
        return protocol == "grpc" if protocol else prefers_grpc
    if protocol and (protocol == "grpc") != was_given("grpc_server"):
        raise BadInputError(f"--protocol {protocol} needs {'--grpc-server' if protocol == 'grpc' else '--http-server'}")
    return was_given("grpc_server")


def _run(options: Options, expects_full_length: bool = True) -> None:
    output = Output.parse(options, [options[name] for name in ("dataset", "prompt_file") if options.get(name)])
    settings = parse_llm_settings(options, expects_full_length)
    require_extra("serving", "uvloop", "grpc" if settings.address.protocol == "grpc" else "aiohttp")
    from kbench.llm.benchmark import benchmark_llm

    with prints_to_stderr():
        results = benchmark_llm(settings)
    was_interrupted = results[-1].method.stopped_by == "interrupt"
    try:
        output.publish(results, [llm_text(result, output.markdown) for result in results])
    except click.exceptions.Exit:  # after Ctrl-C the exit status is 130, even if no request succeeded
        if not was_interrupted:
            raise
    if was_interrupted:
        raise click.Abort
