"""Puts together whichever sections the results support."""

import re
from collections.abc import Mapping, Sequence

import jinja2

from kbench.compare.comparison import compare
from kbench.compare.history import histories, timeline_of
from kbench.report.html import candidate_charts, case_charts, drawing, trend_charts
from kbench.report.html.drawing import Section
from kbench.results.cases import by_case, environment_of, short_labels
from kbench.results.metrics import metric_text, table_metrics
from kbench.results.result import Result
from kbench.units import counted

_MOST_ROWS = 200


def render_page(results: Sequence[Result], base: Sequence[Result] = ()) -> str:
    in_time_order = sorted(results, key=lambda result: environment_of(result).time)
    # Runs of older commits belong to the history alone.
    latest_runs = {
        key: [run for run in runs if environment_of(run).git_commit == environment_of(runs[-1]).git_commit]
        for key, runs in by_case(in_time_order).items()
    }
    latest = [runs[-1] for runs in latest_runs.values()]
    labelled = zip(short_labels(list(latest_runs)), latest, strict=True)
    cases = dict(sorted(labelled, key=lambda entry: _natural(entry[0])))
    of_commits = [result for result in results if environment_of(result).git_commit]
    with drawing.style():
        sections = [
            _summary(cases),
            trend_charts.comparisons(compare(base, [run for runs in latest_runs.values() for run in runs])),
            candidate_charts.speedups(list(cases.values())),
            case_charts.overhead(cases),
            case_charts.breakdown(cases),
            case_charts.roofline(cases),
            trend_charts.sweep_curves(latest_runs),
            trend_charts.history(histories(timeline_of(of_commits))),
            case_charts.samples(cases),
        ]
    devices = dict.fromkeys(filter(None, (environment_of(result).device_name for result in results)))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("page.html").render(
        subtitle=", ".join([f"{counted(len(results), 'run')} of {counted(len(cases), 'case')}", *devices]),
        sections=[section for section in sections if section.charts or section.rows],
    )


def _summary(cases: Mapping[str, Result]) -> Section:
    shown = dict(list(cases.items())[:_MOST_ROWS])
    metrics = table_metrics([result.metrics for result in shown.values()])
    rows = [
        {
            "case": label,
            **{name: metric_text(name, result.metrics[name]) if name in result.metrics else "" for name in metrics},
            "remarks": result.error or " ".join(notice.code for notice in result.warnings),
        }
        for label, result in shown.items()
    ]
    more = f" These are the first {len(shown)} of {len(cases):,}." if len(shown) < len(cases) else ""
    return Section("Cases", f"The latest run of each.{more}", rows=rows)


def _natural(label: str) -> str:
    """Sorts batch_size=8 before batch_size=64."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label)
