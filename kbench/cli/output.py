"""Where the results of a measuring command go."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from kbench.cli.values import options
from kbench.files import check_writable
from kbench.results.files import encode_results, write_results
from kbench.results.result import Result
from kbench.results.text import render, warning_lines

STANDARD_OUTPUT = "-"

markdown_option = click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
json_option = click.option(
    "--json", "json_path", metavar="FILE", help="Write the results as JSON; - for standard output."
)
output_options = options(json_option, markdown_option)


@dataclass(frozen=True)
class Output:
    json_path: str | None
    markdown: bool

    @classmethod
    def take_from(cls, given: dict[str, Any]) -> "Output":
        output = cls(given.pop("json_path"), given.pop("markdown"))
        if output.json_path not in (None, STANDARD_OUTPUT):
            check_writable(output.json_path or "", "--json")
        return output

    def say(self, text: str) -> None:
        """Text for people, which gives way to JSON on standard output."""
        click.echo(text, err=self.json_path == STANDARD_OUTPUT)

    def deliver(
        self,
        measure: Callable[[], Sequence[Result]],
        details: Callable[[Sequence[Result]], list[str]] | None = None,
        with_table: bool = True,
    ) -> None:
        """Run `measure`, then store and print its results. Exits with 1 if any of them is a failure."""
        with _stdout_to_stderr():  # whatever users' code prints is no part of the results
            results = measure()
        try:
            if self.json_path and self.json_path != STANDARD_OUTPUT:
                write_results(self.json_path, results)
        finally:  # a full disk must not cost the user the figures too
            sections = ([render(results, self.markdown)] if with_table else []) + (details(results) if details else [])
            self.say("\n\n".join(sections))
        if self.json_path == STANDARD_OUTPUT:
            click.echo(encode_results(results), nl=False)
        for line in warning_lines(results):
            click.echo(line, err=True)
        if any(result.error for result in results):
            click.get_current_context().exit(1)


def note(message: str) -> None:
    click.echo(f"note: {message}", err=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    real_stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(real_stdout, 1)
        os.close(real_stdout)
