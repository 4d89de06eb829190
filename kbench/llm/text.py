"""An LLM result as people read it: times with their percentiles, then rates, then what was counted."""

from kbench.results.metrics import metric_text
from kbench.results.result import Result
from kbench.tables import paragraph, plain, table
from kbench.units import counted, percent_text, significant

_TIMES = {
    "ttft": "time to first token",
    "first_answer": "time to first answer token",
    "tpot": "time per output token",
    "chunk_gap": "gap between chunks",
    "latency": "whole request",
    "send_delay": "delay before sending",
}
_COLUMNS = {"median": "_ms", "p90": "_p90_ms", "p99": "_p99_ms"}
_RATES = {"output_tokens_per_s": "output tokens/s", "requests_per_s": "requests/s"}
_TOKEN_SOURCES = {"server": "by the server", "tokenizer": "by the tokenizer", "chunks": "as one a chunk"}
_FAILED = "requests_failed_"


def render_run(result: Result, markdown: bool = False) -> str:
    iteration = f", iteration {result.params['iteration']}" if "iteration" in result.params else ""
    title = f"{result.name}  {result.description}{iteration}"
    facts = {"throughput": _rates(result), "goodput": _goodput(result), "requests": _requests(result)}
    facts |= {"tokens": _tokens(result), "client": _client(result)}
    lines = [plain(f"{label:<12}{text}", markdown) for label, text in facts.items() if text]
    sections = [plain(title, markdown), _time_table(result, markdown), paragraph(lines, markdown)]
    return "\n\n".join(filter(None, sections))


def _time_table(result: Result, markdown: bool) -> str:
    def cell(name: str) -> str:
        return metric_text(name, result.metrics[name]) if name in result.metrics else ""

    heading = f"from the {result.method.timed_from}"
    rows = [
        {heading: label, **{column: cell(stem + ending) for column, ending in _COLUMNS.items()}}
        for stem, label in _TIMES.items()
        if f"{stem}_ms" in result.metrics
    ]
    return table(rows, markdown) if rows else ""


def _rates(result: Result) -> str:
    metrics = result.metrics
    rates = [f"{significant(metrics[name])} {unit}" for name, unit in _RATES.items() if name in metrics]
    return f"{', '.join(rates)}, over {metric_text('duration_ms', metrics['duration_ms'])}" if rates else ""


def _goodput(result: Result) -> str:
    if "goodput_per_s" not in result.metrics:
        return ""
    rate, share = significant(result.metrics["goodput_per_s"]), percent_text(result.metrics["good_pct"])
    return f"{rate} requests/s; {share} met every target"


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
