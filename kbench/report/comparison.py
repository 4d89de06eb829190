"""A comparison as text, Markdown or JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kbench.compare.comparison import Comparison, Row
from kbench.compare.kernel_diff import kernel_changes, signed_time_text
from kbench.results.kernel_names import short_kernel_name
from kbench.results.metrics import metric_text
from kbench.tables import paragraph, plain, table

_VERDICT_ORDER = ("slower", "faster", "changed", "unclear", "same")
_MOST_ROWS = 100
_MOST_EXPLAINED = 10
_KERNELS_NAMED = 3


def comparison_text(comparison: Comparison, markdown: bool = False) -> str:
    rows = sorted(comparison.rows, key=lambda row: (_VERDICT_ORDER.index(row.verdict), -abs(row.worsening)))
    counts = Counter(row.verdict for row in rows)
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()) or "No case is on both sides"
    lines = [f"{summary}."]
    if len(rows) > _MOST_ROWS:
        lines.append(f"The table has the first {_MOST_ROWS} rows, and --json has all.")
    if not all(row.is_confirmed for row in rows):
        lines.append("Unconfirmed: there are too few runs to know the noise between them. `kbench ab` settles it.")
    for heading, labels in (
        ("Failed", comparison.failed),
        ("Only in the base", comparison.only_in_base),
        ("Only in the new", comparison.only_in_new),
    ):
        if labels:
            lines.append(f"{heading}: {plain(_some(labels), markdown)}")
    changed = [row for row in rows if row.verdict in ("slower", "faster") and row.metric == "kernel_time_us"]
    lines += [plain(line, markdown) for line in map(_kernels_behind, changed[:_MOST_EXPLAINED]) if line]
    if markdown:  # a pull request does not show standard error
        lines += [f"Warning: {plain(warning, markdown)}." for warning in comparison.warnings]
    cells = [row_cells(row) for row in rows[:_MOST_ROWS]]
    body = table(cells, markdown, text_columns=("metric", "verdict")) if cells else ""
    return "\n\n".join(filter(None, [body, paragraph(lines, markdown)]))


def row_cells(row: Row) -> dict[str, str]:
    estimate = row.estimate
    has_interval = estimate and (estimate.half_width or row.is_confirmed)
    return {
        "case": row.match.label,
        "metric": row.metric,
        "base": metric_text(row.metric, row.base_value),
        "new": metric_text(row.metric, row.new_value),
        "ratio": f"{estimate.ratio:.3f}" if estimate else "",
        "interval": " to ".join(f"{min(end, 999):.3f}" for end in estimate.interval)
        if estimate and has_interval
        else "",
        "runs": " + ".join(map(str, row.runs)),
        "verdict": row.verdict + ("" if row.is_confirmed else " (unconfirmed)"),
    }


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    rows = [
        {
            "case": row.match.label,
            "name": row.match.new[0].name,
            "params": row.match.new[0].params,
            "metric": row.metric,
            "base": row.base_value,
            "new": row.new_value,
            "ratio": row.estimate and row.estimate.ratio,
            "interval": row.estimate and row.estimate.interval,
            "runs": row.runs,
            "verdict": row.verdict,
            "confirmed": row.is_confirmed,
        }
        for row in comparison.rows
    ]
    return {**vars(comparison), "rows": rows}


def _kernels_behind(row: Row) -> str:
    if not (row.match.base[0].kernels and row.match.new[0].kernels):
        return ""
    named = [
        f"{short_kernel_name(change.name)} {signed_time_text(change.effect_us)}"
        + ("" if change.kind == "changed" else f" ({change.kind})")
        for change in kernel_changes(row.match.base, row.match.new, (row.base_value, row.new_value))[:_KERNELS_NAMED]
    ]
    return f"Kernels behind {row.match.label}: {', '.join(named)}" if named else ""


def _some(labels: Sequence[str], most: int = 10) -> str:
    return "; ".join(labels[:most]) + (f"; and {len(labels) - most:,} more" if len(labels) > most else "")
