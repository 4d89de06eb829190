"""The table of request times: a row per metric, and a column per statistic."""

from collections.abc import Mapping, Sequence

from kbench.results.metrics import metric_text
from kbench.results.result import Result
from kbench.tables import table


def time_table(
    result: Result, heading: str, labels: Mapping[str, str], statistics: Sequence[str], markdown: bool
) -> str:
    """`labels` names the row of each metric. What the result lacks is left out."""
    rows = [
        {heading: label, **_cells(result, name, statistics)} for name, label in labels.items() if name in result.metrics
    ]
    return table(rows, markdown) if rows else ""


def _cells(result: Result, name: str, statistics: Sequence[str]) -> dict[str, str]:
    stem = name.removesuffix("_ms")
    names = {statistic: name if statistic == "median" else f"{stem}_{statistic}_ms" for statistic in statistics}
    return {column: metric_text(own, result.metrics[own]) for column, own in names.items() if own in result.metrics}
