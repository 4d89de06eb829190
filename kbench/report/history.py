"""Histories as text."""

from collections.abc import Sequence

from kbench.compare.history import Series, short_commit
from kbench.compare.levels import LEAST_POINTS
from kbench.results.metrics import metric_text
from kbench.tables import paragraph, plain, table

_BARS = "▁▂▃▄▅▆▇█"
_LEAST_BAR_RANGE = 0.1  # of the value, so that plain noise draws flat
_LATEST_COMMITS = 30
_MOST_ROWS = 100


def history_text(histories: Sequence[Series], markdown: bool = False) -> str:
    shown = sorted(histories, key=lambda series: (not series.shifts, -series.worsening))[:_MOST_ROWS]
    rows = [
        {
            "case": series.label,
            "metric": series.metric,
            "commits": f"{len(series.commits):,}",
            "first": metric_text(series.metric, series.values[0]),
            "latest": metric_text(series.metric, series.values[-1]),
            "trend": _bars(series.values[-_LATEST_COMMITS:]),
        }
        for series in shown
    ]
    lines = [series.describe(shift) for series in shown for shift in series.shifts] or ["No level changed."]
    if short := sum(len(series.commits) < LEAST_POINTS for series in histories):
        lines.append(f"{short:,} of {len(histories):,} series have under {LEAST_POINTS} commits, too few to judge.")
    if len(histories) > len(shown):
        lines.append(f"The table has {len(shown)} of {len(histories):,} series: choose with --case.")
    sections = [table(rows, markdown, text_columns=("metric", "trend"))]
    if len({series.label for series in histories}) == 1:
        sections.append(_commit_table(histories, markdown))
    return "\n\n".join([*sections, paragraph((plain(line, markdown) for line in lines), markdown)])


def _commit_table(histories: Sequence[Series], markdown: bool) -> str:
    rows: dict[str, dict[str, str]] = {}
    for series in histories:
        for commit, value in list(zip(series.commits, series.values, strict=True))[-_LATEST_COMMITS:]:
            rows.setdefault(commit, {"commit": short_commit(commit)})[series.metric] = metric_text(series.metric, value)
    return table(list(rows.values()), markdown)


def _bars(values: Sequence[float]) -> str:
    low = min(values)
    span = max(max(values) - low, _LEAST_BAR_RANGE * low)
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
