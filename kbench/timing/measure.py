"""`kbench.measure` and `kbench.measure_all`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.results.result import Params, Result, Results
from kbench.results.store import hand_to_collector
from kbench.timing.case import Arguments, Case
from kbench.timing.session import measure_cases
from kbench.timing.settings import Settings


def measure(fn: Callable[..., Any], *, name: str | None = None, **options: Any) -> Result:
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
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "names_flags"]
    if unknown := sorted(settings.keys() - known):
        raise BadInputError(
            f"measure has no option {unknown[0]!r}; it has inputs, setup, bytes, flops, params, {', '.join(known)}"
        )
    if not functions or not isinstance(functions, Mapping):
        raise BadInputError('measure_all needs functions by name, such as {"old": f, "new": g}')
    rotation = [()] if inputs is None else list(inputs)
    cases = [
        Case(name=str(name), fn=fn, inputs=rotation, setup=setup, bytes=bytes, flops=flops, params=_plain(params))
        for name, fn in functions.items()
    ]
    results = measure_cases(cases, Settings(**settings))
    hand_to_collector(results)
    return Results(zip(functions, results, strict=True))


def _plain(params: Params | None) -> Params:
    """As the result file holds them: a dtype becomes its text, and a shape a list."""
    try:
        return msgspec.convert(msgspec.json.decode(msgspec.json.encode(params or {}, enc_hook=_scalar)), Params)
    except msgspec.ValidationError as error:
        raise BadInputError(f"params holds numbers, text and flat lists of them: {error}") from error


def _scalar(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
