"""An LLM result as people read it: times with their percentiles, then rates, then what was counted."""

from kbench.report.request_times import time_table
from kbench.results.metrics import label_of, metric_text
from kbench.results.result import Result
from kbench.tables import paragraph, plain
from kbench.units import counted, percent_text, significant

_TIMES = ("ttft_ms", "first_answer_ms", "tpot_ms", "chunk_gap_ms", "latency_ms", "send_delay_ms")
# Every row of this table is a latency of some kind, so the plain label would not say which.
_TIME_LABELS = {name: label_of(name) for name in _TIMES} | {"latency_ms": "whole request"}
_RATES = ("output_tokens_per_s", "requests_per_s")
_TOKEN_SOURCES = {"server": "by the server", "tokenizer": "by the tokenizer", "chunks": "as one a chunk"}
_FAILED = "requests_failed_"


def llm_text(result: Result, markdown: bool = False) -> str:
    iteration = f", iteration {result.params['iteration']}" if "iteration" in result.params else ""
    title = plain(f"{result.name}  {result.description}{iteration}", markdown)
    times = time_table(result, f"from the {result.method.timed_from}", _TIME_LABELS, ("median", "p90", "p99"), markdown)
    facts = {"throughput": _rates, "goodput": _goodput, "requests": _requests, "tokens": _tokens, "client": _client}
    lines = [plain(f"{label:<12}{text}", markdown) for label, fact in facts.items() if (text := fact(result))]
    return "\n\n".join(filter(None, [title, times, paragraph(lines, markdown)]))


def _rates(result: Result) -> str:
    metrics = result.metrics
    rates = [f"{significant(metrics[name])} {label_of(name)}/s" for name in _RATES if name in metrics]
    return f"{', '.join(rates)}, over {metric_text('duration_ms', metrics['duration_ms'])}" if rates else ""


def _goodput(result: Result) -> str:
    if "goodput_per_s" not in result.metrics:
        return ""
    rate, share = significant(result.metrics["goodput_per_s"]), percent_text(result.metrics["good_pct"])
    return f"{rate} requests/s; {share} {label_of('good_pct')}"


def _requests(result: Result) -> str:
    metrics = result.metrics
    text = f"{metrics['requests_ok']:,} ok, {metrics['requests_failed']:,} failed"
    causes = [f"{name.removeprefix(_FAILED)}: {count:,}" for name, count in metrics.items() if name.startswith(_FAILED)]
    text += f" ({', '.join(causes)})" if causes else ""
    text += f", {metrics['requests_abandoned']:,} abandoned" if "requests_abandoned" in metrics else ""
    warmup = result.method.warmup_requests
    return text + (f", after {counted(warmup, 'warmup request')}" if warmup else "")


def _tokens(result: Result) -> str:
    metrics = result.metrics
    if "output_tokens" not in metrics:
        return ""
    sources = [text for name, text in _TOKEN_SOURCES.items() if name in str(result.method.token_source)]
    text = f"{metrics['output_tokens']:,} out, counted {' and '.join(sources)}"
    text += f"; {metrics['input_tokens']:,} in" if "input_tokens" in metrics else ""
    return text + (f", {percent_text(metrics['cached_input_pct'])} cached" if "cached_input_pct" in metrics else "")


def _client(result: Result) -> str:
    forms = {"loop_lag_p99_ms": "event loop {} late at p99", "client_cpu_pct": "{} of a core"}
    metrics = result.metrics
    return ", ".join(form.format(metric_text(name, metrics[name])) for name, form in forms.items() if name in metrics)
