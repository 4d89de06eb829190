"""`kbench.measure` and `kbench.measure_all`: the family of plain Python functions."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.families.family import Candidate, Family, Lineup
from kbench.families.run import run_family
from kbench.report.printable import PrintableResult, Results
from kbench.results.result import Params
from kbench.results.store import hand_to_collector
from kbench.timing.case import Arguments
from kbench.timing.settings import Settings


def measure(fn: Callable[..., Any], *, name: str | None = None, **options: Any) -> PrintableResult:
    """Warm the device up, then time the kernels that `fn` runs. The options are those of `measure_all`."""
    name = name or getattr(fn, "__name__", type(fn).__name__)
    return measure_all({name: fn}, **options)[name]


def measure_all(
    functions: Mapping[str, Callable[..., Any]],
    *,
    inputs: Iterable[Arguments] | None = None,
    setup: Callable[[], object] | None = None,
    bytes: float | None = None,
    flops: float | None = None,
    params: Params | None = None,
    **settings: Any,
) -> Results:
    """Measure several functions in turns, so that drift affects them alike.

    inputs:  argument tuples; the calls cycle through them
    setup:   runs before each call, untimed
    bytes, flops:  moved and done by one call; they give bandwidth and FLOP/s
    params:  what identifies the case beside its name, for comparisons
    settings:  warmup_ms, warmup_runs, iters, budget_ms, cache, flush_bytes, device, threads,
        cuda_graph, profile and trace, as docs/measure.md describes them
    """
    if not functions or not isinstance(functions, Mapping):
        raise BadInputError('measure_all needs functions by name, such as {"old": f, "new": g}')
    shared = {"inputs": [()] if inputs is None else list(inputs), "setup": setup, "bytes": bytes, "flops": flops}
    results = run_family(_Functions(settings_from(settings), functions, plain_params(params), shared))
    hand_to_collector(results)
    return Results(zip(functions, map(PrintableResult.of, results), strict=True))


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
        return [Lineup(self._candidates, self.settings)]


def settings_from(options: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "names_flags"]
    if unknown := sorted(options.keys() - known):
        raise BadInputError(
            f"measure has no option {unknown[0]!r}; it has inputs, setup, bytes, flops, params, {', '.join(known)}"
        )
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
