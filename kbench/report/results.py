"""Results as plain text or Markdown."""

import math
from collections.abc import Iterable, Sequence

from kbench.results.cases import numbered_apart
from kbench.results.environment import Environment
from kbench.results.metrics import interval_name, label_of, metric_text
from kbench.results.result import Params, Result, params_text
from kbench.results.speedup import speedup_interval_pct
from kbench.tables import paragraph, plain, table
from kbench.units import counted, percent_text, time_text

_TIMING_COLUMNS = (
    *("wall_time_us", "overhead_pct", "bandwidth_gb_s", "traffic_gb_s"),
    *("peak_share_pct", "total_bandwidth_gb_s", "gflop_s", "table_bytes"),
)
_TWO_DIGITS_FROM_PCT = 5


def render(results: Sequence[Result], markdown: bool = False) -> str:
    """What was measured and how, then a row a result."""
    heading_lines = [line for line in (_title(results), conditions_line(results)) if line]
    heading = paragraph((plain(line, markdown) for line in heading_lines), markdown)
    is_timing = all("wall_time_us" in result.metrics or not result.metrics for result in results)
    body = _timing_table(results, markdown) if is_timing else _metric_table(results, markdown)
    return f"{heading}\n\n{body}" if heading else body


def render_with_warnings(results: Sequence[Result]) -> str:
    return "\n\n".join(filter(None, [render(results), "\n".join(warning_lines(results))]))


def warning_lines(results: Sequence[Result], labels: Sequence[str] = ()) -> list[str]:
    """Each error and warning once, with its rows' labels unless it holds for them all."""
    affected: dict[tuple[str, str], list[str]] = {}
    for label, result in zip(labels or row_labels(results)[1], results, strict=True):
        found = [(f"warning [{notice.code}]", notice.message) for notice in result.warnings]
        for key in [("error", result.error)] if result.error else found:
            affected.setdefault(key, []).append(label)
    return [
        plain(f"{kind}: {message}" if len(rows) == len(results) else f"{kind}: {', '.join(rows)}: {message}")
        for (kind, message), rows in affected.items()
    ]


def row_labels(results: Sequence[Result]) -> tuple[str, list[str]]:
    """A heading, and for each result a label made of what tells it from the others. No two labels are alike."""
    names = [result.name for result in results]
    keys = _telling_params(results)
    if len(set(names)) == len(names) > 1 or not keys:
        heading, labels = "case", names
    elif len(set(names)) == 1:
        heading = ", ".join(keys)
        labels = [", ".join(str(result.params.get(key, "-")) for key in keys) for result in results]
    else:
        heading, labels = "case", [f"{result.name} {params_text(_own(result, keys))}".strip() for result in results]
    return heading, numbered_apart(labels)


def _telling_params(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.params)
    first = results[0].params
    return [key for key in keys if key == "backend" or any(r.params.get(key) != first.get(key) for r in results)]


def _own(result: Result, keys: Sequence[str]) -> Params:
    return {key: result.params[key] for key in keys if key in result.params}


def _title(results: Sequence[Result]) -> str:
    first = results[0]
    if any(result.name != first.name for result in results):
        return ""
    shared = {key: value for key, value in first.params.items() if all(r.params.get(key) == value for r in results)}
    descriptions = [result.description.split(", ") for result in results if result.description]
    shared_parts = [part for part in first.description.split(", ") if all(part in own for own in descriptions)]
    details = ", ".join(shared_parts) or params_text(shared)
    return f"{first.name}  {details}" if details else ""


def conditions_line(results: Sequence[Result]) -> str:
    measured = [result for result in results if not result.error]
    parts = list(dict.fromkeys(_device(r.environment) for r in measured if r.environment and r.environment.device_name))
    if warmups := _span(result.metrics.get("warmup_ms") for result in measured):
        parts.append(f"warmed up {warmups} ms")
    if calls := _span(result.metrics.get("calls") for result in measured):
        stops = dict.fromkeys(r.method.stopped_by for r in measured if r.method.stopped_by)
        parts.append(f"{calls} call{'' if calls == '1' else 's'}" + (f" ({', '.join(stops)})" if stops else ""))
    return " | ".join(parts + _cache_states(results))


def _cache_states(results: Sequence[Result]) -> list[str]:
    """Where rows differ in it, each state names its rows."""
    stated = [result for result in results if result.method.cache_state and not result.error]
    states = [result.method.cache_state or "" for result in stated]
    if len(set(states)) > 1:  # each row has a working set of its own size, but the size of a flush is a setting
        states = [s if r.method.cache == "cold" else s.partition(" (")[0] for r, s in zip(stated, states, strict=True)]
    if len(set(states)) <= 1:
        return states[:1]
    label_of_row = dict(zip(map(id, results), row_labels(results)[1], strict=True))
    # One parameter often decides it, and is shorter than a list of the rows.
    namings = [[f"{key}={result.params.get(key, '-')}" for result in stated] for key in _telling_params(stated)]
    names = next(
        (own for own in namings if len(set(zip(own, states, strict=True))) == len(set(own)) < len(stated)),
        [label_of_row[id(result)] for result in stated],
    )
    rows_of: dict[str, dict[str, None]] = {}
    for state, name in zip(states, names, strict=True):
        rows_of.setdefault(state, {})[name] = None
    return [f"{state} for {'; '.join(rows)}" for state, rows in rows_of.items()]


def _device(environment: Environment) -> str:
    if environment.device_type == "cpu" and environment.threads:
        return f"{environment.device_name}, {counted(environment.threads, 'thread')}"
    return environment.device_name


def _span(values: Iterable[float | None]) -> str:
    known = sorted(value for value in values if value is not None)
    ends = [f"{value:,.0f}" if value >= 1 else f"{value:.1g}" for value in known[:1] + known[-1:]]
    return " to ".join(dict.fromkeys(ends))


def _timing_table(results: Sequence[Result], markdown: bool) -> str:
    heading, labels = row_labels(results)
    rows = []
    for label, result in zip(labels, results, strict=True):
        row = {heading: label, label_of("kernel_time_us"): kernel_time_cell(result)}
        row["p99"] = metric_cell(result, "kernel_time_p99_us")
        row |= {label_of(name): metric_cell(result, name) for name in _TIMING_COLUMNS}
        rows.append(row | {"error": error_cell(result), "speedup": _speedup_cell(result, results)})
    return table(rows, markdown)


def _speedup_cell(result: Result, results: Sequence[Result]) -> str:
    """Over the reference if there is one, and otherwise over the slowest row that does the same job."""
    if any(other.method.timed_outputs_checked is not None for other in results):
        speedup, interval_pct = result.metrics.get("speedup"), result.metrics.get(interval_name("speedup"), 0.0)
    else:
        speedup, interval_pct = _speedup_over_slowest(result, results)
    if not speedup:
        return ""
    # A steady row can have a baseline that is not.
    return f"{speedup:.2f}x" + (f" ± {percent_text(interval_pct)}" if interval_pct >= _TWO_DIGITS_FROM_PCT else "")


def _speedup_over_slowest(own: Result, results: Sequence[Result]) -> tuple[float | None, float]:
    """And its interval, in percent."""
    rivals = [(time_us, other) for other in results if _job(other) == _job(own) and (time_us := _rated_us(other))]
    if not (own_us := _rated_us(own)) or len(rivals) < 2:
        return None, 0.0
    slowest_us, slowest = max(rivals, key=lambda rival: rival[0])
    return slowest_us / own_us, speedup_interval_pct(own, slowest, "kernel_time_us") or 0.0


def _rated_us(result: Result) -> float | None:
    """Kernel time is never set against wall time, or against a fallback's time."""
    return result.time_us if result.time_metric == "kernel_time_us" and not result.is_handicapped else None


def _job(result: Result) -> tuple[Params, int | None]:
    params = {key: value for key, value in result.params.items() if key not in ("backend", "candidate")}
    return params, result.method.output_group


def error_cell(result: Result) -> str:
    error = result.metrics.get("relative_error")
    return "" if error is None else f"{error:.1e}" if error else "0"


def metric_cell(result: Result, name: str) -> str:
    return metric_text(name, result.metrics[name]) if name in result.metrics else ""


def kernel_time_cell(result: Result) -> str:
    if result.kernel_time_us is None:
        return "failed" if result.error else "declined" if result.is_declined else "none"
    interval_pct = result.metrics.get("kernel_time_interval_pct")
    is_rough = interval_pct is None or interval_pct >= _TWO_DIGITS_FROM_PCT
    rounds_past_wall_time = float(f"{result.kernel_time_us:.2g}") > result.metrics.get("wall_time_us", math.inf)
    text = time_text(result.kernel_time_us, digits=2 if is_rough and not rounds_past_wall_time else 3)
    return text if interval_pct is None else f"{text} ± {percent_text(max(interval_pct, 0.1))}"


def _metric_table(results: Sequence[Result], markdown: bool) -> str:
    labels = row_labels(results)[1] if len(results) > 1 else ["value"]
    rows: dict[str, dict[str, str]] = {}
    for label, result in zip(labels, results, strict=True):
        for name, value in result.metrics.items():
            rows.setdefault(name, {"metric": name})[label] = metric_text(name, value)
    return table(list(rows.values()), markdown)
