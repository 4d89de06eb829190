"""The candidates of `kbench ops`, drawn together over their shapes."""

from collections.abc import Sequence

from kbench.report.html.drawing import Chart, Section, bar_axes, finished, shortened
from kbench.report.ops import grouped, varying_axes
from kbench.results.cases import environment_of
from kbench.results.result import REFERENCE, Result, params_text

_MOST_CHARTS, _MOST_SHAPES = 12, 40
_MARKERS = "osD^vP*X"


def speedups(latest: Sequence[Result]) -> Section:
    section = Section("Candidates", "Speedup over the reference of the same shape. A failed candidate has no mark.")
    rated = [r for r in latest if "speedup" in r.metrics and r.params.get("candidate", REFERENCE) != REFERENCE]
    groups = grouped(rated, lambda result: (result.name, environment_of(result).device_name))
    if len(groups) > _MOST_CHARTS:
        section.explanation += f" These are the first {_MOST_CHARTS} of {len(groups):,} benchmarks."
    for (name, device), own in list(groups.items())[:_MOST_CHARTS]:
        section.charts.append(_chart(own, f"{name} on {device}"))
    return section


def _chart(results: Sequence[Result], caption: str) -> Chart:
    varying = varying_axes(results)

    def shape_text(result: Result) -> str:
        return params_text({axis: result.params.get(axis) for axis in varying}) or result.name

    shapes = list(dict.fromkeys(map(shape_text, results)))
    if len(shapes) > _MOST_SHAPES:
        caption, shapes = f"{caption}: the first {_MOST_SHAPES} of {len(shapes):,} shapes", shapes[:_MOST_SHAPES]
    axes = bar_axes(shapes)
    axes.axvline(1, color="black", linewidth=1)
    by_candidate = grouped((r for r in results if shape_text(r) in shapes), lambda r: str(r.params["candidate"]))
    marks = [
        axes.scatter(
            [result.metrics["speedup"] for result in own],
            [shapes.index(shape_text(result)) for result in own],
            marker=_MARKERS[number % len(_MARKERS)],
        )
        for number, own in enumerate(by_candidate.values())
    ]
    axes.set(xlim=(0, None), xlabel="speedup")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(marks, [shortened(name, 30) for name in by_candidate], loc="upper left", bbox_to_anchor=(1, 1))
    return finished(axes, caption)
