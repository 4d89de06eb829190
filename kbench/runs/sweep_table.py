"""A sweep's results: the mean and deviation across repeats."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbench.errors import KbenchError
from kbench.export.spreadsheet import csv_table
from kbench.files import write_whole
from kbench.results.cases import by_case, environment_of
from kbench.results.metrics import metric_text, table_metrics
from kbench.results.result import Result
from kbench.runs.sweep_file import Job, Point, Sweep
from kbench.tables import plain, table
from kbench.units import with_deviation

_TELLING_PARAMS = ("backend", "copies")  # one command can give several results


@dataclass
class Row:
    """The runs of one case on one kind of hardware."""

    coordinates: dict[str, Any]
    runs: list[Result]
    metrics: Sequence[str]

    @property
    def problem(self) -> str:
        return "; ".join(dict.fromkeys(run.error for run in self.runs if run.error))

    @property
    def warning_codes(self) -> str:
        return " ".join(dict.fromkeys(notice.code for run in self.runs for notice in run.warnings))

    def mean_and_deviation(self, metric: str) -> tuple[float | None, float | None]:
        values = [run.metrics[metric] for run in self.runs if metric in run.metrics]
        return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None

    def cell(self, metric: str) -> str:
        mean, deviation = self.mean_and_deviation(metric)
        if mean is None:
            return ""
        return (
            metric_text(metric, mean)
            if deviation is None
            else with_deviation(metric_text(metric, mean), mean, deviation)
        )


def summarise(sweep: Sweep, results_of: Mapping[Job, Sequence[Result]]) -> list[Row]:
    at_point: dict[Point, list[Result]] = {}
    for job, results in results_of.items():
        at_point.setdefault(job.point, []).extend(results)
    everything = [result for results in at_point.values() for result in results]
    has_named = any(name in result.metrics for result in everything for name in sweep.metrics)
    metrics = sweep.metrics if has_named else table_metrics([result.metrics for result in everything])
    names_device = len({environment_of(result).device_name for result in everything if not result.error}) > 1
    rows = []
    for point, results in at_point.items():
        for key, runs in by_case(results).items():
            own = {name: runs[0].params[name] for name in _TELLING_PARAMS if name in runs[0].params}
            rows.append(
                Row({**point.coordinates, **own, **({"hardware": key.hardware} if names_device else {})}, runs, metrics)
            )
    return rows


def as_text(rows: Sequence[Row], markdown: bool) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.coordinates))
    cells = [
        {
            **{key: str(row.coordinates.get(key, "")) for key in keys},
            "runs": str(len(row.runs)),
            **{metric: row.cell(metric) for metric in row.metrics},
            "warnings": row.warning_codes,
            "failed": row.problem,
        }
        for row in rows
    ]
    return table(cells, markdown, text_columns=("warnings", "failed"))


def as_csv(rows: Sequence[Row]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.coordinates))
    cells = []
    for row in rows:
        entry = {**{key: row.coordinates.get(key) for key in keys}, "runs": len(row.runs)}
        for metric in row.metrics:
            entry[f"{metric}_mean"], entry[f"{metric}_deviation"] = row.mean_and_deviation(metric)
        cells.append({**entry, "warnings": row.warning_codes, "failed": row.problem})
    return csv_table(cells).removesuffix("\n")


def append_experiment(folder: Path, experiment: str, rows: Sequence[Row]) -> None:
    """Each case has a Markdown file, whose table gets a row for this experiment."""
    stems = [
        "_".join(["output", *(re.sub(r"[^\w.-]+", "-", str(value)) for value in row.coordinates.values())])[:200]
        for row in rows
    ]
    if len(set(stems)) < len(stems):
        raise KbenchError("--append-to: two cases would share a file name")
    for stem, row in zip(stems, rows, strict=True):
        if row.problem:
            continue
        path = folder / f"{stem}.md"
        heading = _markdown_row(["experiment", *row.metrics]) + "|" + "---|" * (1 + len(row.metrics)) + "\n"
        text = path.read_text(encoding="utf-8-sig").rstrip("\n") + "\n" if path.exists() else ""
        # A row goes under the last table only if that has the same columns.
        if not re.search(re.escape(heading) + r"(\|.*\n)*\Z", text):
            text += ("\n" if text else "") + heading
        write_whole(path, (text + _markdown_row([experiment, *map(row.cell, row.metrics)])).encode())


def _markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(plain(cell, markdown=True) for cell in cells) + " |\n"
