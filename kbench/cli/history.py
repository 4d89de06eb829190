"""`kbench history`."""

import html
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kbench.cli.comparison_options import Percent, metric_option
from kbench.cli.output import Output, json_option, markdown_option, note
from kbench.cli.result_inputs import load, results_argument
from kbench.cli.values import was_given
from kbench.compare.history import Series, histories, is_committed, why_latest_is_unjudged
from kbench.errors import BadInputError, KbenchError
from kbench.report.history import history_text
from kbench.tables import plain
from kbench.web import UnreachableError, check_private_channel, post_json

_FINDINGS_POSTED = 20


@click.command()
@results_argument
@click.option("--case", default="", help="Only cases with this text in their name or parameters.")
@metric_option
@click.option("--since", metavar="COMMIT", help="Start at this commit, to accept the changes before it.")
@click.option("--check", is_flag=True, help="Exit with 1 if a case is slower than at its best.")
@click.option("--fail-above", type=Percent(min=0), default="3%", help="How much slower, for --check.")
@click.option("--webhook", metavar="URL", envvar="KBENCH_WEBHOOK", help="Post what --check finds; also KBENCH_WEBHOOK.")
@json_option
@markdown_option
def command(paths: Sequence[Path], check: bool, fail_above: float, webhook: str | None, **given: Any) -> None:
    """Show each case over commits, from the store or from RESULTS, and find where its level changed."""
    output = Output.take_from(given, inputs=paths)
    check = check or was_given("fail_above")
    if was_given("webhook") and not check:
        raise BadInputError("--webhook posts what --check finds, so it needs --check")
    if webhook and check:
        check_private_channel(webhook, "--webhook")
    results = load(paths, keep_samples=False)
    committed = list(filter(is_committed, results))
    if len(committed) < len(results):
        note(f"left out {len(results) - len(committed):,} results that were measured on uncommitted changes")
    found = histories(committed, **given)
    if not found:
        problem = "no result matches; check --case and --metric, and that the runs are of this branch's commits"
        raise KbenchError(problem) if check else BadInputError(problem)
    output.emit(history_text(found, output.markdown), lambda: {"histories": list(map(_as_json, found))})
    slower = [series for series in found if series.worsening > fail_above]
    if check and slower:
        findings = [
            f"{series.label} is {100 * series.worsening:.1f}% slower than at its best. "
            + "; ".join(map(series.describe, series.shifts))
            for series in sorted(slower, key=lambda series: -series.worsening)
        ]
        if webhook:
            _post(webhook, findings)
        raise KbenchError(plain(findings[0]) + (f" (and {len(findings) - 1:,} more)" if len(findings) > 1 else ""))
    if check and (gap := why_latest_is_unjudged(results, given["case"])):
        raise KbenchError(plain(gap))


def _as_json(series: Series) -> dict[str, Any]:
    changes = [
        {
            "kind": "creep" if shift.is_creep else "step",
            "after_commit": series.commits[shift.last_before],
            "by_commit": series.commits[shift.first_after],
            "ratio": math.exp(shift.level_after - shift.level_before),
        }
        for shift in series.shifts
    ]
    names = {"case": series.label, "hardware": series.hardware, "metric": series.metric}
    return {**names, "commits": series.commits, "values": series.values, "changes": changes}


def _post(url: str, findings: Sequence[str]) -> None:
    # Chat services read `text`, and treat angle brackets in it as links and mentions.
    text = html.escape("\n".join(["kbench found a slowdown:", *findings[:_FINDINGS_POSTED]]), quote=False)
    try:
        status = post_json(url, {"text": text, "findings": findings})
        if not 200 <= status < 300:
            note(f"the webhook answered with status {status}")
    except UnreachableError as error:
        note(f"the webhook gave {error}")
