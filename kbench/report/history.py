"""Histories as text or JSON."""

import math
from collections.abc import Sequence
from typing import Any

from kbench.compare.history import Series
from kbench.compare.levels import LEAST_POINTS, Shift
from kbench.results.metrics import metric_text
from kbench.tables import paragraph, plain, table

_BARS = "▁▂▃▄▅▆▇█"
_LEAST_BAR_RANGE = 0.1  # of the value, so that plain noise draws flat
_LATEST_COMMITS = 30
_MOST_ROWS = 100
_SHORT_COMMIT = 10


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
    lines = [shift_text(series, shift) for series in shown for shift in series.shifts] or ["No level changed."]
    short = sum(len(series.commits) < LEAST_POINTS for series in histories)
    if short:
        lines.append(
            f"{short:,} of {len(histories):,} series have under {LEAST_POINTS} commits, too few to show steps."
        )
    if len(histories) > len(shown):
        lines.append(f"The table has {len(shown)} of {len(histories):,} series: choose with --case.")
    sections = [table(rows, markdown, text_columns=("metric", "trend"))]
    if len({series.key for series in histories}) == 1:
        sections.append(_commit_table(histories, markdown))
    return "\n\n".join([*sections, paragraph((plain(line, markdown) for line in lines), markdown)])


def history_json(histories: Sequence[Series]) -> dict[str, Any]:
    return {"histories": [_series_json(series) for series in histories]}


def shift_text(series: Series, shift: Shift) -> str:
    change_pct = 100 * math.expm1(shift.level_after - shift.level_before)
    motion = "crept" if shift.is_creep else "stepped"
    first, last = short_commit(series.commits[shift.last_before]), short_commit(series.commits[shift.first_after])
    cause = ", and the machine's own speed changed as much" if shift.could_be_the_machine else ""
    return f"{series.label}: {series.metric} {motion} {change_pct:+.1f}% in {first}..{last}{cause}"


def short_commit(commit: str) -> str:
    """Outside a repository a time stands for the commit, and stays whole."""
    return commit[:_SHORT_COMMIT] if commit.isalnum() else commit


def _series_json(series: Series) -> dict[str, Any]:
    changes = [
        {
            "kind": "creep" if shift.is_creep else "step",
            "after_commit": series.commits[shift.last_before],
            "by_commit": series.commits[shift.first_after],
            "ratio": math.exp(shift.level_after - shift.level_before),
            "could_be_the_machine": shift.could_be_the_machine,
        }
        for shift in series.shifts
    ]
    names = {"case": series.label, "hardware": series.key.hardware, "metric": series.metric}
    return {**names, "commits": series.commits, "values": series.values, "changes": changes}


def _commit_table(histories: Sequence[Series], markdown: bool) -> str:
    rows: dict[str, dict[str, str]] = {}
    for series in histories:
        points = list(zip(series.commits, series.values, strict=True))
        for commit, value in points[-_LATEST_COMMITS:]:
            row = rows.setdefault(commit, {"commit": short_commit(commit)})
            row[series.metric] = metric_text(series.metric, value)
    return table(list(rows.values()), markdown)


def _bars(values: Sequence[float]) -> str:
    low = min(values)
    span = max(max(values) - low, _LEAST_BAR_RANGE * low)
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
