"""A sweep's results: the mean and deviation across repeats."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbench.errors import KbenchError
from kbench.export.spreadsheet import csv_table
from kbench.files import write_whole
from kbench.results.metrics import metric_text
from kbench.results.result import Result
from kbench.tables import plain, table
from kbench.units import with_deviation

_LONGEST_FILE_STEM = 200


@dataclass
class SweepRow:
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


def as_text(rows: Sequence[SweepRow], markdown: bool) -> str:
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


def as_csv(rows: Sequence[SweepRow]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.coordinates))
    cells = []
    for row in rows:
        entry = {**{key: row.coordinates.get(key) for key in keys}, "runs": len(row.runs)}
        for metric in row.metrics:
            entry[f"{metric}_mean"], entry[f"{metric}_deviation"] = row.mean_and_deviation(metric)
        cells.append({**entry, "warnings": row.warning_codes, "failed": row.problem})
    return csv_table(cells).removesuffix("\n")


def append_experiment(folder: Path, experiment: str, rows: Sequence[SweepRow]) -> None:
    """Each case has a Markdown file, whose table gets a row for this experiment."""
    stems = list(map(_file_stem, rows))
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


def _file_stem(row: SweepRow) -> str:
    words = [re.sub(r"[^\w.-]+", "-", str(value)) for value in row.coordinates.values()]
    return "_".join(["output", *words])[:_LONGEST_FILE_STEM]


def _markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(plain(cell, markdown=True) for cell in cells) + " |\n"
