"""The one runner: set up, check, measure, annotate and export."""

import contextlib
from collections.abc import Generator

from kbench.families.family import CandidateError, Declined, Family, Lineup
from kbench.results.result import DECLINED, Notice, Result
from kbench.timing.case import Case
from kbench.timing.state import preserved_state, settle_allocator
from kbench.timing.tracing import NOT_RUN, Timed, export_trace


def run_family(family: Family) -> list[Result]:
    """The results in the order of their lineups. Within each, failed candidates come last."""
    results: list[Result] = []
    traced: list[Timed] = []
    settle_allocator()
    with preserved_state(family.settings.threads), contextlib.ExitStack() as cleanup:
        lineups = family.lineups()
        if isinstance(lineups, Generator):  # it may hold a mode such as no_grad, which an error must end too
            cleanup.callback(lineups.close)
        for lineup in lineups:
            timed, failures = _run_lineup(lineup)
            own_results = [entry.result for entry in timed] + failures
            family.lineup_done(own_results)
            results += own_results
            traced += [entry for entry in timed if entry.warmup_unix_ns != NOT_RUN]
            del lineup  # frees its tensors before the next ones are made
    if family.settings.trace is not None:
        label_of = dict(zip(map(id, results), family.row_labels(results), strict=False))
        export_trace(family.settings.trace, traced, [label_of[id(entry.result)] for entry in traced if label_of])
    return results


def _run_lineup(lineup: Lineup) -> tuple[list[Timed], list[Result]]:
    cases: list[Case] = []
    failures: list[Result] = []
    notices: list[Notice] = []
    for candidate in lineup.candidates:
        name, params, description = candidate.name, candidate.params, candidate.description
        try:
            cases.append(Case(name=name, params=params, description=description, **candidate.build()))
        except Declined as reason:
            declined = [Notice(DECLINED, str(reason) or "it does not support this case")]
            failures.append(Result(name=name, params=params, warnings=declined, environment=lineup.environment))
        except CandidateError as error:
            if candidate.if_left_out and cases:
                notices.append(candidate.if_left_out(str(error)))
            else:
                failure = Result(name=name, params=params, description=description, error=str(error))
                failure.environment = lineup.environment
                failures.append(failure)
    timed = (
        [Timed(entry.result, entry.warmup_unix_ns, entry.captured) for entry in lineup.measure(cases)] if cases else []
    )
    for entry in timed:
        entry.result.warnings += dict.fromkeys(notices)
    return timed, failures
