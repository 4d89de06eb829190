"""`kbench query`."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from kbench.cli.output import note
from kbench.cli.result_inputs import benchmark_name_option, load_as_records, results_argument
from kbench.cli.values import choice
from kbench.errors import BadInputError, describe
from kbench.export import sql_text
from kbench.export.database import query
from kbench.export.spreadsheet import csv_lines
from kbench.imports import require_extra
from kbench.results.cases import numbered_apart
from kbench.results.metrics import declared_metric
from kbench.tables import table

_FORMATS = ("text", "markdown", "csv", "json")
_MOST_TABLE_ROWS = 1000
_OPTION, _SQL_FILE = re.compile(r"--?\w[\w-]*(=.*)?"), re.compile(r"(?i).+\.sql")
_VALUE_IN_MS = re.compile(r"""['"=,](\w+_ms)(?=['",]|$)""")
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


# A query that starts with a comment looks like an option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("sql")
@results_argument
@click.option("--param", "assignments", metavar="NAME=VALUE", multiple=True, help="Sets the query's {NAME: Type}.")
@click.option("--format", "form", type=choice(_FORMATS), default="text", help="json is JSON Lines.")
@benchmark_name_option
def command(sql: str, paths: Sequence[Path], assignments: Sequence[str], form: str, benchmark_name: str) -> None:
    """Run ClickHouse SQL over RESULTS, or the store, as the table oss_ci_benchmark_v3.

    SQL is the query itself, a file whose name ends in .sql, or - for standard input.
    """
    require_extra("sql", "chdb")
    sql = _query_text(sql)
    given = dict(map(_name_and_value, assignments))
    parameters, left_empty = sql_text.bind_parameters(sql, given)
    records = load_as_records(paths, benchmark_name)
    if "repo" in left_empty and (repo := records.only_repository()):  # to the dashboards an empty one matches nothing
        parameters, left_empty = sql_text.bind_parameters(sql, given | {"repo": repo})
    if left_empty:
        note(f"these parameters are empty: {', '.join(left_empty)}")
    is_verbatim = form == "json" or sql_text.has_format_clause(sql)
    answer = query(records, sql, "JSONEachRow" if is_verbatim else "JSONCompactEachRowWithNames", parameters)
    if in_ms := _names_in_ms([sql, *assignments]):
        note(f"kbench's v3 records hold times in microseconds: {in_ms[0]} is {in_ms[0].removesuffix('_ms')}_us there")
    if is_verbatim or not answer:
        click.echo(answer, nl=False)
        return
    lines = msgspec.json.Decoder(list).decode_lines(answer.decode(errors="replace"))
    headings, *rows = ([_flattened(value) for value in line] for line in lines)
    if form == "csv":
        click.echo(csv_lines([headings, *rows]), nl=False)
    else:
        click.echo(_answer_table(headings, rows, markdown=form == "markdown"))


def _names_in_ms(texts: Sequence[str]) -> list[str]:
    """kbench's metrics that are named as values, which would match no record."""
    return [name for text in texts for name in _VALUE_IN_MS.findall(text) if declared_metric(name)]


def _query_text(argument: str) -> str:
    if _OPTION.fullmatch(argument):
        raise click.NoSuchOption(argument)
    sql = argument
    if argument == "-" or _SQL_FILE.fullmatch(argument):
        try:
            with click.open_file(argument, "rb") as file:
                content = file.read()
            sql = content.decode("utf-16" if content.startswith(_UTF_16_MARKS) else "utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise BadInputError(f"cannot read the query in {argument}: {describe(error)}") from error
    if sql_text.is_empty(sql):
        raise BadInputError("the query is empty")
    return sql


def _name_and_value(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise BadInputError(f"--param {assignment}: write it as NAME=VALUE")
    return name.strip(), value


def _flattened(value: Any) -> Any:
    return msgspec.json.encode(value).decode() if isinstance(value, list | dict) else value


def _cell(value: Any) -> str:
    return "NULL" if value is None else str(value)


def _answer_table(headings: list[str], rows: list[list[Any]], markdown: bool) -> str:
    if not rows:
        return "No rows."
    headings = numbered_apart(headings)
    cells = [dict(zip(headings, map(_cell, row), strict=True)) for row in rows[:_MOST_TABLE_ROWS]]
    text_columns = [name for name, value in zip(headings, rows[0], strict=True) if isinstance(value, str)]
    text = table(cells, markdown, text_columns, keeps_empty_columns=True)
    if len(rows) > len(cells):
        text += f"\n\nThese are the first {len(cells):,} of {len(rows):,} rows; --format csv or json gives all."
    return text
