"""A comparison as text, Markdown or JSON."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kbench.compare.change import KERNEL_TIME, MetricChange
from kbench.compare.comparison import Comparison
from kbench.compare.kernel_diff import kernel_changes
from kbench.compare.verdict import FLOOR
from kbench.report.kernel_diff import signed_time_text
from kbench.results.kernel_names import short_kernel_names
from kbench.results.metrics import metric_text
from kbench.results.statistics import median
from kbench.tables import paragraph, plain, table
from kbench.units import percent_text

_VERDICT_ORDER = ("slower", "faster", "changed", "unclear", "same")
_MOST_ROWS = 100
_MOST_EXPLAINED = 10
_MOST_LISTED = 10
_KERNELS_NAMED = 3
_WIDEST_LOG = 5  # keeps an unbounded interval printable


def comparison_text(comparison: Comparison, markdown: bool = False) -> str:
    changes = sorted(comparison.changes, key=_place_in_table)
    cells = [change_cells(change) for change in changes[:_MOST_ROWS]]
    body = table(cells, markdown, text_columns=("metric", "verdict")) if cells else ""
    lines = _summary(changes) + [plain(line, markdown) for line in _remarks(comparison, changes)]
    if markdown:  # a pull request does not show standard error
        lines += [f"Warning: {plain(warning, markdown)}." for warning in comparison.warnings]
    return "\n\n".join(filter(None, [body, paragraph(lines, markdown)]))


def change_cells(change: MetricChange) -> dict[str, str]:
    estimate = change.estimate
    remark = " (not judged)" if not change.is_judged else "" if change.is_confirmed else " (unconfirmed)"
    return {
        "case": change.match.label,
        "metric": change.metric,
        "base": metric_text(change.metric, change.base_value),
        "new": metric_text(change.metric, change.new_value),
        "ratio": f"{estimate.ratio:.3f}" if estimate else "",
        "interval": " to ".join(f"{min(end, 999):.3f}" for end in estimate.interval) if estimate else "",
        "runs": " + ".join(map(str, change.runs)),
        "verdict": change.verdict + remark,
    }


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    rows = [
        {
            "case": change.match.label,
            "name": change.match.new[0].name,
            "params": change.match.new[0].params,
            "metric": change.metric,
            "base": change.base_value,
            "new": change.new_value,
            "ratio": change.estimate and change.estimate.ratio,
            "interval": change.estimate and change.estimate.interval,
            "runs": change.runs,
            "verdict": change.verdict,
            "confirmed": change.is_confirmed,
            "judged": change.is_judged,
        }
        for change in comparison.changes
    ]
    lists = ("only_in_base", "only_in_new", "failed", "gaps", "warnings")
    return {"rows": rows, **{name: getattr(comparison, name) for name in lists}}


def sensitivity_text(comparison: Comparison, pair_count: int, took_turns: bool, is_self_comparison: bool) -> str:
    """The last line of `ab`."""
    floors_pct = [
        100 * math.expm1(min(change.estimate.half_width, _WIDEST_LOG) + FLOOR)
        for change in comparison.changes
        if change.estimate and change.is_judged
    ]
    if not floors_pct:
        return ""
    opening = "Both sides are the same, so this is the noise floor: over" if is_self_comparison else "Over"
    manner = "in turns" if took_turns else "one process at a time"
    typical = percent_text(median(floors_pct))
    worst = f", and {percent_text(max(floors_pct))} in the noisiest case" if len(floors_pct) > 1 else ""
    return f"{opening} {pair_count} pairs run {manner}, the smallest change that could be called is {typical}{worst}."


def _place_in_table(change: MetricChange) -> tuple[bool, int, float]:
    return not change.is_judged, _VERDICT_ORDER.index(change.verdict), -abs(change.worsening)


def _summary(changes: Sequence[MetricChange]) -> list[str]:
    counts = Counter(change.verdict for change in changes if change.is_judged)
    totals = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    lines = [f"{totals or 'No case could be compared'}."]
    if len(changes) > _MOST_ROWS:
        lines.append(f"The table has the first {_MOST_ROWS} rows, and --json has all.")
    if not all(change.is_confirmed for change in changes):
        lines.append("Unconfirmed: too few runs to know the noise between them. `kbench ab` measures it.")
    if any(change.estimate and change.estimate.is_widened_by_machine for change in changes):
        lines.append("The machine's own speed differed between the sides, and the intervals allow for that.")
    if not all(change.is_judged for change in changes):
        lines.append("Not judged: time outside the kernels rose. `--metric wall_time_us` judges it.")
    return lines


def _remarks(comparison: Comparison, changes: Sequence[MetricChange]) -> list[str]:
    lists = {
        "Only in the base": comparison.only_in_base,
        "Only in the new": comparison.only_in_new,
        "Missing evidence": comparison.gaps,
    }
    lines = [f"Failed: {failure}" for failure in comparison.failures[:_MOST_LISTED]]
    if len(comparison.failures) > _MOST_LISTED:
        lines.append(f"Failed: {len(comparison.failures) - _MOST_LISTED:,} more")
    lines += [f"{heading}: {_some(entries)}" for heading, entries in lists.items() if entries]
    moved = [change for change in changes if change.verdict in ("slower", "faster") and change.metric == KERNEL_TIME]
    return lines + [_kernels_behind(change) for change in moved[:_MOST_EXPLAINED]]


def _kernels_behind(change: MetricChange) -> str:
    match = change.match
    if not (match.base[0].kernels and match.new[0].kernels):
        return ""
    kernels = kernel_changes(match.base, match.new, (change.base_value, change.new_value))[:_KERNELS_NAMED]
    names = short_kernel_names(kernel.name for kernel in kernels)
    named = [
        f"{names[kernel.name]} {signed_time_text(kernel.effect_us)}"
        + ("" if kernel.kind == "changed" else f" ({kernel.kind})")
        for kernel in kernels
    ]
    return f"Kernels behind {match.label}: {', '.join(named)}" if named else ""


def _some(entries: Sequence[str]) -> str:
    more = f"; and {len(entries) - _MOST_LISTED:,} more" if len(entries) > _MOST_LISTED else ""
    return "; ".join(entries[:_MOST_LISTED]) + more
