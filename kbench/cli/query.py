"""`kbench query`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from kbench.cli.result_inputs import benchmark_name_option, load_as_records, results_argument
from kbench.cli.values import choice
from kbench.errors import BadInputError
from kbench.export.database import query
from kbench.export.spreadsheet import csv_lines
from kbench.imports import require_extra
from kbench.tables import table

_FORMATS = ("text", "markdown", "csv", "json")
_MOST_TABLE_ROWS = 1000
_OWN_FORMAT_CLAUSE = re.compile(r"(?i)\bformat\s+\w+\s*(settings\b.*)?;?\s*$")


@click.command()
@click.argument("sql")
@results_argument
@click.option("--format", "form", type=choice(_FORMATS), default="text", help="json is JSON Lines.")
@benchmark_name_option
def command(sql: str, paths: Sequence[Path], form: str, benchmark_name: str) -> None:
    """Run ClickHouse SQL over RESULTS, or the store, as the table oss_ci_benchmark_v3."""
    require_extra("sql", "chdb")
    if not sql.strip():
        raise BadInputError("the query is empty")
    is_verbatim = form == "json" or _OWN_FORMAT_CLAUSE.search(sql)
    records = load_as_records(paths, benchmark_name)
    answer = query(records, sql, "JSONEachRow" if is_verbatim else "JSONCompactEachRowWithNames")
    if is_verbatim or not answer:
        click.echo(answer, nl=False)
        return
    lines = msgspec.json.Decoder(list).decode_lines(answer.decode(errors="replace"))
    headings, *rows = ([_flattened(value) for value in line] for line in lines)
    if form == "csv":
        click.echo(csv_lines([headings, *rows]), nl=False)
    else:
        click.echo(_answer_table(headings, rows, markdown=form == "markdown"))


def _flattened(value: Any) -> Any:
    return msgspec.json.encode(value).decode() if isinstance(value, list | dict) else value


def _answer_table(headings: list[str], rows: list[list[Any]], markdown: bool) -> str:
    if not rows:
        return "No rows."
    cells = [dict(zip(headings, map(str, row), strict=True)) for row in rows[:_MOST_TABLE_ROWS]]
    text_columns = [name for name, value in zip(headings, rows[0], strict=True) if isinstance(value, str)]
    text = table(cells, markdown, text_columns)
    if len(rows) > len(cells):
        text += f"\n\nThese are the first {len(cells):,} of {len(rows):,} rows; --format csv or json gives all."
    return text
