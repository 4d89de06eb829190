"""`kbench.measure` and `kbench.measure_all`: the family of plain Python functions."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.families.check.steps import ForwardStep
from kbench.families.check.variants import rescaling
from kbench.families.checked import CheckedLineup
from kbench.families.family import Candidate, Family, Lineup
from kbench.families.problem import Problem
from kbench.families.run import run_family
from kbench.families.unchecked import UncheckedLineup
from kbench.report.printable import PrintableResult, Results
from kbench.results.result import Params
from kbench.results.store import hand_to_collector
from kbench.timing.case import Arguments, Case
from kbench.timing.settings import Settings


def measure(fn: Callable[..., Any], *, name: str | None = None, **options: Any) -> PrintableResult:
    """Warm the device up, then time the kernels that `fn` runs. The options are those of `measure_all`."""
    name = name or getattr(fn, "__name__", type(fn).__name__)
    return measure_all({name: fn}, **options)[name]


def measure_all(
    functions: Mapping[str, Callable[..., Any]],
    *,
    inputs: Iterable[Arguments] | None = None,
    reference: str | None = None,
    tolerance: float | None = None,
    vary_inputs: bool = True,
    setup: Callable[[], object] | None = None,
    bytes: float | None = None,
    flops: float | None = None,
    params: Params | None = None,
    **settings: Any,
) -> Results:
    """Measure several functions in turns, so that drift affects them alike.

    inputs:  argument tuples; the calls cycle through them
    reference:  the name of the function that the others are checked against, and that speedups are over
    tolerance, vary_inputs:  for that check, as in `Problem`
    setup:   runs before each call, untimed
    bytes, flops:  moved and done by one call; they give bandwidth and FLOP/s
    params:  what identifies the case beside its name, for comparisons
    settings:  warmup_ms, warmup_runs, iters, budget_ms, cache, flush_bytes, device, threads,
        cuda_graph, profile and trace, as docs/measure.md describes them
    """
    if not functions or not isinstance(functions, Mapping):
        raise BadInputError('measure_all needs functions by name, such as {"old": f, "new": g}')
    timing, case_params = settings_from(settings), plain_params(params)
    shared: dict[str, Any] = {"inputs": [()] if inputs is None else list(inputs), "setup": setup}
    shared |= {"bytes": bytes, "flops": flops}
    if reference is None:
        if tolerance is not None or not vary_inputs:
            raise BadInputError("tolerance and vary_inputs belong to the check, so they need reference=NAME")
        results = run_family(_Functions(timing, functions, case_params, shared))
    else:
        check = {"tolerance": tolerance, "vary_inputs": vary_inputs}
        in_any_order = run_family(_CheckedFunctions(timing, functions, reference, case_params, shared, check))
        by_name = {result.name: result for result in in_any_order}
        results = [by_name[str(name)] for name in functions]
    hand_to_collector([result for result in results if not result.is_declined])
    return Results(zip(functions, map(PrintableResult.of, results), strict=True))


class _CheckedFunctions(Family):
    def __init__(
        self,
        settings: Settings,
        functions: Mapping[str, Callable[..., Any]],
        reference: str,
        params: Params,
        shared: dict[str, Any],
        check: dict[str, Any],
    ) -> None:
        super().__init__(settings)
        if reference not in functions:
            raise BadInputError(f"reference={reference!r} is none of the functions: {', '.join(map(str, functions))}")
        for name, fn in functions.items():
            Case(name=str(name), fn=fn, **shared)  # refuses what a plain measurement would
        self._params, self._reference, self._setup = params, reference, shared["setup"]
        self._draws = [rescaling(arguments, check["vary_inputs"]) for arguments in shared["inputs"]]
        self._problem = Problem(
            inputs=self._draws[0],
            reference=functions[reference],
            candidates={str(name): fn for name, fn in functions.items() if name != reference},
            bytes=shared["bytes"],
            flops=shared["flops"],
            **check,
        )

    def lineups(self) -> list[Lineup]:
        def identify(candidate: str | None) -> tuple[str, Params]:
            return candidate or str(self._reference), dict(self._params)

        step_of = functools.partial(ForwardStep, setup=self._setup)
        return [CheckedLineup(self._problem, self.settings, identify, step_of, self._draws)]


class _Functions(Family):
    def __init__(
        self, settings: Settings, functions: Mapping[str, Callable[..., Any]], params: Params, shared: dict[str, Any]
    ) -> None:
        super().__init__(settings)
        self._candidates = [
            Candidate(name=str(name), params=dict(params), build={**shared, "fn": fn}.copy)
            for name, fn in functions.items()
        ]

    def lineups(self) -> list[Lineup]:
        return [UncheckedLineup(self._candidates, self.settings)]


def settings_from(options: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "names_flags"]
    if unknown := sorted(options.keys() - known):
        options_text = ", ".join(["inputs", "reference", "setup", "bytes", "flops", "params", *known])
        raise BadInputError(f"measure has no option {unknown[0]!r}; it has {options_text}")
    return Settings(**options)


def plain_params(params: Mapping[str, Any] | None) -> Params:
    """As the result file holds them: a dtype becomes its text, and a shape a list."""
    try:
        return msgspec.convert(msgspec.json.decode(msgspec.json.encode(params or {}, enc_hook=_scalar)), Params)
    except msgspec.ValidationError as error:
        raise BadInputError(f"params holds numbers, text and flat lists of them: {error}") from error


def _scalar(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
