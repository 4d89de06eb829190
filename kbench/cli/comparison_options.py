"""What `compare`, `ab`, `bisect` and `history` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.output import Output
from kbench.cli.values import Finite, flag_of, option_group, was_given
from kbench.compare.comparison import Comparison
from kbench.compare.gate import Gate, GateDecision, Outcome
from kbench.errors import BadInputError, KbenchError
from kbench.report.comparison import comparison_json, comparison_text
from kbench.report.gate import gate_lines, gate_reasons
from kbench.tables import paragraph, plain


class UndecidedError(KbenchError):
    exit_status = int(Outcome.UNDECIDED)


class Percent(Finite):
    """Gives a share. The sign is required, since a bare 0.05 could mean 5% or 0.05%."""

    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not str(value).strip().endswith("%"):
            self.fail(f"write {value} with a percent sign, as in 2.5%.", param, ctx)
        return super().convert(str(value).strip()[:-1], param, ctx) / 100


metric_option = click.option(
    "--metric", "metrics", multiple=True, help="A metric to judge; may be repeated.  [default: each case's main ones]"
)
detect_option = click.option(
    "--detect", type=Percent(min=1.5), default="5%", help="The smallest slowdown that must not be missed."
)
limit_option = click.option(
    "--fail-above",
    type=Percent(min=0),
    help="Gate at this limit, as in 2.5%: exit with 1 if a case is slower or gone, and 3 if the data cannot tell.",
)
allowance_options = option_group(
    click.option("--allow-missing", is_flag=True, help="Let the gate pass although cases of the base are gone."),
    click.option("--allow-undecided", is_flag=True, help="Let the gate pass where the data cannot tell."),
)


def parse_output(json_path: str | None, markdown: bool = False, inputs: Sequence[Path] = ()) -> Output:
    return Output.parse({"json_path": json_path, "markdown": markdown}, inputs)


def parse_gate(
    limit: float | None, detect: float, allow_missing: bool, allow_undecided: bool, switch: str = "--fail-above"
) -> Gate | None:
    if limit is not None:
        return Gate(limit, detect, allow_missing, allow_undecided)
    for name in ("allow_missing", "allow_undecided"):
        if was_given(name):
            raise BadInputError(f"{flag_of(name)} is for a gate, so it needs {switch}")
    return None


def publish_comparison(
    comparison: Comparison, output: Output, gate: Gate | None, remedy: str, footer: str = ""
) -> None:
    """`remedy` tells the user how to get more runs."""
    text = "\n\n".join(filter(None, [comparison_text(comparison, output.markdown), footer]))
    for warning in comparison.warnings:
        click.echo(f"warning: {plain(warning)}", err=True)
    if gate is None:
        output.emit(text, lambda: comparison_json(comparison))
    else:
        publish_gated(text, comparison_json(comparison), output, gate, gate.decide(comparison), remedy)


def publish_gated(
    text: str, document: dict[str, Any], output: Output, gate: Gate, decision: GateDecision, remedy: str
) -> None:
    """Adds the decision to the text and the JSON, prints them, and exits with the decision's status."""
    lines = gate_lines(gate, decision, remedy)
    if decision.outcome is Outcome.PASSED or output.markdown:  # otherwise the error message has it
        sentences = [lines[0][0].upper() + lines[0][1:] + ("" if lines[1:] else "."), *lines[1:]]
        text += "\n\n" + paragraph((plain(line, output.markdown) for line in sentences), output.markdown)
    summary = {"outcome": decision.outcome.name.lower(), "reasons": gate_reasons(decision, remedy)}
    output.emit(text.strip(), lambda: {**document, "gate": summary})
    if decision.outcome is not Outcome.PASSED:
        error = KbenchError if decision.outcome is Outcome.FAILED else UndecidedError
        raise error("\n".join(map(plain, lines)))
