"""Reasons to doubt a run's figures."""

import re
from collections.abc import Iterator, Sequence

from kbench.llm.distortion import BUSY_PCT, HARMLESS_DELAY_MS
from kbench.llm.exchange import Exchange
from kbench.llm.metrics import Metrics
from kbench.llm.settings import LlmSettings
from kbench.results.result import Notice
from kbench.units import percent_text

_HARMLESS_SHARE_OF_WAIT = 0.1
_HARMLESS_IDLE_PCT = 10
_MOSTLY_CACHED_PCT = 50
_SHORT_SHARE = 0.8
_HARMLESS_TPOT_ERROR = 0.01


def find_notices(
    settings: LlmSettings, replies: Sequence[Exchange], metrics: Metrics, withheld: Sequence[str]
) -> Iterator[Notice]:
    """`replies` are the measured requests that succeeded; there is at least one."""
    if withheld:
        yield _on_withheld(metrics, withheld)
    yield from _on_sending(settings, replies, metrics)
    yield from _on_token_counts(replies)
    if metrics.get("chunk_gap_ms") == 0 and "chunk_gap_ms" not in withheld:
        yield Notice(
            "bunched_chunks",
            "most chunks arrived together with the one before, so their times are not when they were made; "
            "look for a proxy that buffers the stream",
        )
    if metrics.get("cached_input_pct", 0) > _MOSTLY_CACHED_PCT:
        yield Notice(
            "prefix_cache",
            f"{percent_text(metrics['cached_input_pct'])} of input tokens came from the server's cache, which lowers "
            f"ttft_ms; {'drop --exact-prompts' if settings.prompts.exact else 'try longer prompts'}",
        )
    yield from _on_lengths(settings, replies, metrics)
    if settings.targets_ms and "requests_per_s" in metrics and "goodput_per_s" not in metrics:
        yield Notice("no_goodput", "a target is on a time that these replies do not show; use --max-latency-ms")


def _on_lengths(settings: LlmSettings, replies: Sequence[Exchange], metrics: Metrics) -> Iterator[Notice]:
    asked = sum(reply.asked_tokens for reply in replies)
    got = metrics.get("output_tokens", asked)
    if settings.expects_full_length and got < _SHORT_SHARE * asked:
        advice = "Try --ignore-eos, if the server takes it"
        if settings.generation.ignore_eos or settings.generation.extra_body.get("ignore_eos"):
            advice = "Use prompts that call for longer replies, or see whether the server's context is too short"
        counts = f"after {got:,} of the {asked:,} tokens asked for"
        yield Notice("short_replies", f"the model stopped early, {counts}; only those count. {advice}")
    if got > asked / _SHORT_SHARE + len(replies):  # some servers count an end token as well
        yield Notice(
            "long_replies",
            f"the replies held {got:,} tokens where {asked:,} were asked for, so the server does not read max_tokens; "
            "give the field that it does read in --extra-body",
        )


def _on_withheld(metrics: Metrics, withheld: Sequence[str]) -> Notice:
    cpu_pct = metrics.get("client_cpu_pct", 0)
    seen = f"used {percent_text(cpu_pct)} of a core" if cpu_pct > BUSY_PCT else "was held up"
    named = [name for name in withheld if re.sub(r"_p\d+_ms$", "_ms", name) not in set(withheld) - {name}]
    return Notice(
        "client_bottleneck",
        f"kbench's own event loop {seen}, so it cannot give {', '.join(named)}; give kbench a core of its own, "
        "or split the load over several processes",
    )


def _on_sending(settings: LlmSettings, replies: Sequence[Exchange], metrics: Metrics) -> Iterator[Notice]:
    wait_ms = metrics.get("ttft_ms", metrics["latency_ms"])
    if settings.load.qps:
        wait_ms -= metrics["send_delay_ms"]  # or a long delay would raise its own threshold
    harmless_ms = max(HARMLESS_DELAY_MS, _HARMLESS_SHARE_OF_WAIT * wait_ms)
    if not settings.load.qps:
        idle_ms = sum(reply.send_delay_ms or 0 for reply in replies)
        idle_pct = 100 * idle_ms / (idle_ms + sum(reply.latency_ms or 0 for reply in replies))
        if idle_pct > _HARMLESS_IDLE_PCT:
            yield Notice(
                "late_sends",
                f"streams spent {percent_text(idle_pct)} of their time connecting or waiting for kbench, which lowers "
                "the load and is in no time but send_delay_ms; try more requests, or --warmup-requests",
            )
        return
    late = sum((reply.send_delay_ms or 0) > harmless_ms for reply in replies)
    if late > _HARMLESS_SHARE_OF_WAIT * len(replies):
        cap = "for a slot under --concurrency, " if settings.load.concurrency else ""
        yield Notice(
            "late_sends",
            f"{late:,} of {len(replies):,} requests waited {cap}for a connection or for kbench before they were sent; "
            "ttft_ms and latency_ms include that wait, and send_delay_ms shows it",
        )


def _on_token_counts(replies: Sequence[Exchange]) -> Iterator[Notice]:
    if any(reply.output_tokens is None for reply in replies):
        yield Notice(
            "no_token_count",
            "the server gave no token count and sent several tokens at a time, so there are no figures per token; "
            "pass --tokenizer",
        )
    # If a reply has as many chunks as the tokens asked for, each chunk was certainly one token.
    elif any(reply.token_source == "chunks" and reply.output_tokens != reply.asked_tokens for reply in replies):
        yield Notice(
            "tokens_from_chunks",
            "the server gave no token count, so each chunk counts as one token; if it may hold more, pass --tokenizer",
        )
    unsure = [reply for reply in replies if reply.tpot_ms is not None and reply.first_chunk_tokens is None]
    tokens = sum(reply.output_tokens or 0 for reply in unsure)
    chunks = sum(len(reply.chunk_times_s) for reply in unsure)
    if tokens - chunks - len(unsure) > _HARMLESS_TPOT_ERROR * tokens:  # end-of-sequence has no chunk
        yield Notice(
            "several_tokens_a_chunk",
            f"{tokens:,} tokens came in {chunks:,} chunks; tpot_ms estimates the tokens in each first chunk "
            "from its length. To count them, pass --tokenizer",
        )
