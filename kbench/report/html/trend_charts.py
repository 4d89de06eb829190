"""Charts across runs: sweep curves, comparisons and history."""

import math
import statistics
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from kbench.compare.comparison import Comparison
from kbench.compare.history import Series
from kbench.report.comparison import change_cells
from kbench.report.history import shift_text, short_commit
from kbench.report.html.case_charts import MOST_BARS, MOST_CHARTS
from kbench.report.html.drawing import (
    ACCENT,
    BAD,
    GOOD,
    MUTED,
    Section,
    bar_axes,
    finished,
    shortened,
    small_axes,
    ticks_in,
)
from kbench.results.cases import CaseKey, plain_key, short_labels
from kbench.results.metrics import better_sign, headline_metrics
from kbench.results.result import Result

_MOST_CURVES = 8
_LOG_AXIS_FROM = 8  # the ratio of the largest value to the smallest
_VERDICT_COLOURS = {"slower": BAD, "faster": GOOD}


def sweep_curves(runs_of: Mapping[CaseKey, Sequence[Result]]) -> Section:
    section = Section("Sweeps", "The mean across runs, with their standard deviation, as one option varies.")
    families: dict[tuple[str, str], list[CaseKey]] = {}
    for key, runs in runs_of.items():
        for name, value in runs[0].params.items():
            if isinstance(value, int | float) and not isinstance(value, bool) and value > 0 and runs[0].metrics:
                families.setdefault((key.name, name), []).append(key)
    for (case_name, option), keys in families.items():
        family = [runs_of[key] for key in keys]
        curves: dict[str, list[Sequence[Result]]] = {}
        without_option = [_without(key, runs_of[key][0], option) for key in keys]
        for label, runs in zip(short_labels(without_option), family, strict=True):
            curves.setdefault(label, []).append(runs)
        curves = {label: points for label, points in curves.items() if len(points) > 1}
        for metric in headline_metrics(family[0][0].metrics)[:2] if curves else ():
            if len(section.charts) < MOST_CHARTS:
                section.charts.append(finished(_curves(curves, option, metric), f"{case_name}: {metric} by {option}"))
    return section


def _without(key: CaseKey, result: Result, option: str) -> CaseKey:
    params = {name: value for name, value in result.params.items() if name != option}
    conditions = key.conditions._replace(threads=0) if option == "threads" else key.conditions
    return key._replace(params=plain_key(Result(name=key.name, params=params)).params, conditions=conditions)


def _curves(curves: Mapping[str, Sequence[Sequence[Result]]], option: str, metric: str) -> Axes:
    axes = small_axes()
    places: set[float] = set()
    for label, points in list(curves.items())[:_MOST_CURVES]:
        values = {
            float(str(runs[0].params[option])): [r.metrics[metric] for r in runs if metric in r.metrics]
            for runs in points
        }
        xs = sorted(x for x in values if values[x])
        deviations = [statistics.stdev(values[x]) if len(values[x]) > 1 else 0 for x in xs]
        name = shortened(label.removeprefix(points[0][0].name).strip() or label, 48)
        axes.errorbar(
            xs,
            [statistics.fmean(values[x]) for x in xs],
            deviations,
            marker="o",
            markersize=3,
            capsize=2,
            label=f" {name}",
        )
        places.update(xs)
    if places and max(places) >= _LOG_AXIS_FROM * min(places):
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = sorted(places)[:: math.ceil(len(places) / 8) or 1]
    axes.set_xticks(ticks, [f"{x:,g}" for x in ticks])
    axes.yaxis.set_major_formatter(ticks_in(metric))
    axes.set(xlabel=option, ylim=(0, None))
    axes.legend(fontsize=7, title=f"{_MOST_CURVES} of {len(curves)} curves" if len(curves) > _MOST_CURVES else None)
    return axes


def comparisons(comparison: Comparison) -> Section:
    lone = len(comparison.only_in_base) + len(comparison.only_in_new)
    remarks = [f"{warning[0].upper()}{warning[1:]}." for warning in comparison.warnings[:10]]
    remarks += [f"Cases on one side only: {lone:,}."] if lone else []
    section = Section("Comparison", " ".join(["Each metric over the base's, with its interval.", *remarks]))
    rows = sorted((row for row in comparison.changes if row.estimate), key=lambda row: -abs(row.worsening))[:MOST_BARS]
    if rows:
        axes = bar_axes([f"{row.match.label}: {row.metric}" for row in rows])
        axes.axvline(1, color=MUTED)
        for place, row in enumerate(rows):
            assert row.estimate is not None
            colour = _VERDICT_COLOURS.get(row.verdict, "gray")
            axes.plot(row.estimate.interval, [place] * 2, color=colour)
            axes.plot(
                row.estimate.ratio, place, "o", color=colour, markerfacecolor=colour if row.is_confirmed else "white"
            )
        ratios = [row.estimate.ratio for row in rows if row.estimate]
        low, high = axes.get_xlim()
        axes.set(xlabel="new / base", xlim=(max(low, min(*ratios, 1) / 2), min(high, max(*ratios, 1) * 2)))
        section.charts.append(finished(axes, ""))
        section.rows = [change_cells(row) for row in rows]
    return section


def history(all_series: Sequence[Series]) -> Section:
    section = Section("History", "The median at each commit. Shaded ranges hold a change of level.")
    longer = sorted((series for series in all_series if len(series.commits) > 1), key=lambda series: not series.shifts)
    if len(longer) > MOST_CHARTS:
        section.explanation += f" These are {MOST_CHARTS} of {len(longer):,} series, those that changed first."
    for series in longer[:MOST_CHARTS]:
        axes = small_axes()
        axes.plot(series.values, color=ACCENT, marker=".")
        for shift in series.shifts:
            is_worse = (shift.level_after - shift.level_before) * better_sign(series.metric) < 0
            axes.axvspan(shift.last_before, shift.first_after, color=BAD if is_worse else GOOD, alpha=0.15)
        ticks = range(0, len(series.commits), math.ceil(len(series.commits) / 5))
        axes.set_xticks(ticks, [short_commit(series.commits[tick])[:7] for tick in ticks])
        axes.yaxis.set_major_formatter(ticks_in(series.metric))
        section.charts.append(
            finished(
                axes,
                "; ".join(shift_text(series, shift) for shift in series.shifts) or f"{series.label}: {series.metric}",
            )
        )
    return section
