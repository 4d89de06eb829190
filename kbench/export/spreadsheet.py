"""CSV, escaped so that a spreadsheet takes no cell for a formula."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kbench.results.cases import environment_of
from kbench.results.result import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([as_cell(value) for value in row] for row in rows)
    return text.getvalue()


def csv_table(rows: Sequence[Mapping[str, Any]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    return csv_lines([headings, *([row.get(heading) for heading in headings] for row in rows)])


def encode(results: Sequence[Result]) -> bytes:
    """One row per result."""
    param_names = dict.fromkeys(name for result in results for name in result.params)
    metric_names = dict.fromkeys(name for result in results for name in result.metrics)
    context = ["device", "git_commit", "time", "warnings", "error"]
    taken = {"name", *metric_names, *context}
    params = [f"param_{name}" if name in taken else name for name in param_names]
    rows: list[list[Any]] = [["name", *params, *metric_names, *context]]
    for result in results:
        environment, codes = environment_of(result), " ".join(notice.code for notice in result.warnings)
        rows.append(
            [
                result.name,
                *map(result.params.get, param_names),
                *map(result.metrics.get, metric_names),
                *(environment.device_name, environment.git_commit, environment.time, codes, result.error),
            ]
        )
    return csv_lines(rows).encode()


def as_cell(value: Any) -> Any:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
    return f"'{text}" if isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA_STARTS) else text
