"""A trace's operators beside their times on this device."""

import itertools
import re
from collections.abc import Sequence

from kbench.report.results import conditions_line, kernel_time_cell, metric_cell
from kbench.results.metrics import label_of
from kbench.results.result import Result
from kbench.tables import paragraph, plain, table
from kbench.units import counted, percent_text, time_text

_TENSOR = re.compile(r"(\w*)(\[[\d, ]*\])")
_BETWEEN_ARGUMENTS = re.compile(r", (?![^\[]*\])")
_MOST_SHAPE_CHARACTERS = 60


def replay_sections(results: Sequence[Result], trace_total_us: float, markdown: bool) -> list[str]:
    """`trace_total_us` is the time of all the trace's operators, replayed or not."""
    rows = []
    for number, result in enumerate(results, start=1):
        row = {"#": str(number), "operator": result.name, "tensors": _shapes_text(result)}
        row |= {"calls": metric_cell(result, "recorded_calls")}
        row |= {"share": percent_text(100 * _recorded_total_us(result) / trace_total_us)}
        row |= {"in the trace": metric_cell(result, "recorded_time_us")}
        row |= {"here": "not rebuilt" if result.is_declined else kernel_time_cell(result)}
        rows.append(row | {label_of(rate): metric_cell(result, rate) for rate in ("bandwidth_gb_s", "gflop_s")})
    conditions = conditions_line([result for result in results if not result.is_declined])
    heading = [f"in the trace: {results[0].method.recorded_on}", conditions and f"here: {conditions}"]
    sections = [
        paragraph((plain(line, markdown) for line in heading if line), markdown),
        table(rows, markdown, text_columns=("operator", "tensors")),
        plain(_summary(results, trace_total_us), markdown),
        paragraph((plain(line, markdown) for line in _remarks(results)), markdown),
    ]
    return list(filter(None, sections))


def _recorded_total_us(result: Result) -> float:
    return result.metrics["recorded_time_us"] * result.metrics["recorded_calls"]


def _shapes_text(result: Result) -> str:
    """Without strides and numbers, and with each type only where it changes."""
    arguments = re.sub(r" strides \[[\d, ]*\]", "", str(result.params["arguments"]))
    pieces, last_dtype = [], ""
    for dtype, shape in _TENSOR.findall(arguments):
        if shape != "[]":
            pieces.append(("" if dtype == last_dtype else dtype) + shape.replace(" ", ""))
            last_dtype = dtype
    text = " ".join(pieces)
    return text if len(text) <= _MOST_SHAPE_CHARACTERS else text[: _MOST_SHAPE_CHARACTERS - 3] + "..."


def _summary(results: Sequence[Result], trace_total_us: float) -> str:
    timed = [(result, result.kernel_time_us) for result in results if result.kernel_time_us]
    if not timed:
        return ""
    recorded_us = sum(_recorded_total_us(result) for result, _ in timed)
    replayed_us = sum(time_us * result.metrics["recorded_calls"] for result, time_us in timed)
    return (
        f"Replayed {counted(len(timed), 'operator')}, with {percent_text(100 * recorded_us / trace_total_us)} of the "
        f"operators' time. Their calls took {time_text(recorded_us)} in the trace, and would take "
        f"{time_text(replayed_us)} here."
    )


def _remarks(results: Sequence[Result]) -> list[str]:
    numbers: dict[str, list[str]] = {}
    for number, result in enumerate(results, start=1):
        remark = f"not rebuilt: {result.warnings[0].message}" if result.is_declined else result.description
        numbers.setdefault(remark, []).append(f"#{number}")
    return [f"{', '.join(own)}: {remark}" for remark, own in numbers.items() if remark] + _differences(results)


def _differences(results: Sequence[Result]) -> list[str]:
    """For rows that read alike in the table, the arguments that tell them apart."""
    alike: dict[tuple[str, str], dict[int, list[str]]] = {}
    for number, result in enumerate(results, start=1):
        arguments = _BETWEEN_ARGUMENTS.split(str(result.params["arguments"]))
        alike.setdefault((result.name, _shapes_text(result)), {})[number] = arguments
    lines = []
    for rows in alike.values():
        columns = [column for column in itertools.zip_longest(*rows.values(), fillvalue="none") if len(set(column)) > 1]
        if columns:
            texts = (f"#{number} has {', '.join(own)}" for number, *own in zip(rows, *columns, strict=True))
            lines.append("; ".join(texts))
    return lines
