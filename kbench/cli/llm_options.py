"""The options of `kbench llm`, and the benchmark that they describe."""

from typing import Any

import click
import msgspec

from kbench.cli.output import output_options
from kbench.cli.values import POSITIVE, Decorator, Finite, choice, flag_of, option_group, was_given
from kbench.errors import BadInputError, blaming
from kbench.llm.address import PROTOCOLS, parse_address
from kbench.llm.arrivals import ARRIVALS
from kbench.llm.datasets import MAX_OUTPUT_TOKENS, DatasetRow, read_dataset, read_prompt
from kbench.llm.prompts import DEFAULT_WORDS, MIN_WORDS, Prompts
from kbench.llm.settings import MAX_IN_FLIGHT, GenerationSettings, LlmSettings, Load

ABOVE_ZERO = Finite(min=0.001)
_MAX_PROMPT_WORDS = 10**7
_TARGETS = ("ttft_ms", "tpot_ms", "latency_ms")
# They would change what is sent or how it comes back, behind the back of the arithmetic.
_OWN_FIELDS = ("model", "messages", "prompt", "text_input", "stream", "streaming", "n")

prompt_file_option = click.option("--prompt-file", metavar="FILE", help="A text file with one prompt.")
prompt_words_option = click.option(
    "--prompt-words",
    type=click.IntRange(MIN_WORDS, _MAX_PROMPT_WORDS),
    default=DEFAULT_WORDS,
    help="Length of the prompts made up where none are given.",
)
arrival_options = option_group(
    click.option("--arrivals", type=choice(ARRIVALS), default="constant", help="How paced requests are spaced."),
    click.option("--seed", type=int, default=0, help="For Poisson arrivals."),
    click.option("--duration-s", "--duration", type=ABOVE_ZERO, help="Stop sending after this many seconds."),
    click.option("--warmup-s", type=Finite(min=0), default=0, help="Warm up this long, at the same load."),
)


def dataset_option(required: bool = False) -> Decorator:
    text = 'A JSON list or JSON Lines of {"prompt", "output_len"}.'
    return click.option("--dataset", metavar="FILE", required=required, help=text)


def output_tokens_option(default: int | None, text: str = "Most tokens in a reply.") -> Decorator:
    return click.option("--output-tokens", type=click.IntRange(1, MAX_OUTPUT_TOKENS), default=default, help=text)


def concurrency_option(text: str) -> Decorator:
    return click.option("--concurrency", type=click.IntRange(1, MAX_IN_FLIGHT), help=text)


def total_requests_option(default: int) -> Decorator:
    return click.option(
        "--total-requests", type=POSITIVE, default=default, help="Requests to measure. A duration lifts the default."
    )


def request_options(warmup_requests: int = 0, temperature: float | None = None, top_k: int | None = None) -> Decorator:
    protocols = [protocol for own in PROTOCOLS.values() for protocol in own]
    return option_group(
        click.option("--model", help="[default: openai, the first one listed; triton, ensemble]"),
        click.option("--protocol", type=choice(protocols), help="[default: openai, chat; triton, generate-stream]"),
        click.option("--api-key", envvar="KBENCH_API_KEY", show_envvar=True, help="Sent as a bearer token."),
        click.option("--temperature", type=Finite(min=0), default=temperature, help="Sampling temperature."),
        click.option("--top-k", type=click.IntRange(min=-1), default=top_k, help="Sample from this many tokens."),
        click.option("--ignore-eos", is_flag=True, help="Ask for full-length replies; not every server takes it."),
        click.option("--extra-body", metavar="JSON", help="More fields for every request; null removes one."),
        click.option("--exact-prompts", is_flag=True, help="Send prompts without the tag that defeats prefix caches."),
        click.option("--tokenizer", metavar="PATH", help="A tokenizer.json, for a server that counts no tokens."),
        click.option("--warmup-requests", type=click.IntRange(min=0), default=warmup_requests, help="Not measured."),
        click.option("--timeout-s", "--timeout", type=ABOVE_ZERO, default=Load.timeout_s, help="For a whole request."),
        *(click.option(flag_of(f"max_{name}"), type=ABOVE_ZERO, help="A target for goodput.") for name in _TARGETS),
        output_options,
    )


def benchmark_of(given: dict[str, Any], expects_full_length: bool = True) -> LlmSettings:
    """`given` holds the options of `kbench llm run`; a preset may lack those that it has no use for."""
    if not (given["model"] or "").isprintable():
        raise BadInputError("--model holds a line break or bytes that are not text; type it again")
    return LlmSettings(
        name=f"llm-{click.get_current_context().command.name}",
        address=parse_address(given["url"], given["engine"], given["protocol"], given["api_key"]),
        load=_load(given),
        generation=GenerationSettings(
            **{name: given[name] for name in ("model", "temperature", "top_k", "ignore_eos")},
            extra_body=_extra_body(given["extra_body"]),
        ),
        prompts=_prompts(given),
        targets_ms={name: given[f"max_{name}"] for name in _TARGETS if given[f"max_{name}"]},
        tokenizer=given["tokenizer"],
        expects_full_length=expects_full_length,
    )


def _load(given: dict[str, Any]) -> Load:
    fields = {name: given[name] for name in Load.__dataclass_fields__ if given.get(name) is not None}
    if "qps" not in fields:
        fields.setdefault("concurrency", 1)
        if was_given("arrivals"):
            raise BadInputError("--arrivals spaces paced requests, so it needs --qps")
    if "duration_s" in fields and not was_given("total_requests"):
        del fields["total_requests"]
    elif "qps" not in fields:  # a result must not name more streams than there were requests for
        if not was_given("total_requests"):
            fields["total_requests"] = max(fields["total_requests"], fields["concurrency"])
        fields["concurrency"] = min(fields["concurrency"], fields["total_requests"])
    return Load(**fields)


def _prompts(given: dict[str, Any]) -> Prompts:
    sources = [flag_of(name) for name in ("prompt_file", "dataset", "prompt_words") if was_given(name)]
    if len(sources) > 1:
        raise BadInputError(f"{' and '.join(sources)} each say what the prompts are; give one")
    rows: list[DatasetRow] = []
    if given.get("dataset") is not None:
        with blaming("--dataset"):
            rows = read_dataset(given["dataset"])
            _check_lengths(rows, given["output_tokens"])
    elif given.get("prompt_file") is not None:
        with blaming("--prompt-file"):
            rows = [read_prompt(given["prompt_file"])]
    elif given["exact_prompts"]:
        raise BadInputError("--exact-prompts needs --prompt-file or --dataset")
    words = given.get("prompt_words", DEFAULT_WORDS)
    return Prompts(rows=rows, words=words, output_tokens=given["output_tokens"], exact=given["exact_prompts"])


def _check_lengths(rows: list[DatasetRow], output_tokens: int | None) -> None:
    """A misspelt key must not turn quietly into a default length."""
    lacking = next((number for number, row in enumerate(rows, 1) if row.output_tokens is None), None)
    if lacking and not output_tokens:
        raise BadInputError(f'row {lacking} has no "output_len"; add it, or pass --output-tokens for all rows')


def _extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"--extra-body: it is not a JSON object such as '{{\"top_p\": 0.9}}': {error}") from error
    if own := [name for name in _OWN_FIELDS if name in fields]:
        raise BadInputError(f"--extra-body: kbench's measurement depends on {', '.join(own)}; leave it out")
    if fields.get("max_tokens") is not None:
        raise BadInputError("--extra-body: give max_tokens as --output-tokens")
    return fields
