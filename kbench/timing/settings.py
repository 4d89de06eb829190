"""How to measure: the options of `measure`, validated. Imports no torch."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal

from kbench.errors import BadInputError
from kbench.files import PathLike, check_writable
from kbench.results.result import Params

MAX_ITERS = 10_000_000
MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/measure.md describes each option."""

    warmup_ms: float | None = None
    warmup_runs: int | None = None
    iters: int | None = None
    budget_ms: float = 500
    cache: Literal["warm", "cold"] = "warm"
    flush_bytes: int | None = None
    device: str | None = None
    threads: int | None = None
    cuda_graph: bool = False
    profile: bool = True
    trace: PathLike | None = None
    names_flags: bool = False  # messages name the command line's flags, and not these options

    def __post_init__(self) -> None:
        check_number("warmup_ms", self.warmup_ms, Real, least=0)
        check_number("warmup_runs", self.warmup_runs, Integral, least=0)
        check_number("iters", self.iters, Integral, least=1, most=MAX_ITERS)
        check_number("budget_ms", self.budget_ms, Real, least=0)
        check_number("flush_bytes", self.flush_bytes, Integral, least=1)
        check_number("threads", self.threads, Integral, least=1, most=MAX_THREADS)
        if self.cache not in ("warm", "cold"):
            raise BadInputError(f'cache must be "warm" or "cold", not {self.cache!r}')
        if self.flush_bytes and self.cache == "warm":
            raise BadInputError('flush_bytes sizes the flush of cache="cold", but cache is "warm"')
        if self.trace is not None:
            if not self.profile:
                raise BadInputError("trace needs the profiler, which profile=False turns off")
            check_writable(self.trace, "trace")

    def option(self, name: str) -> str:
        """What the user types to change the setting `name`, for a message."""
        switches = {"profile": ("profile=False", "--no-profile"), "cuda_graph": ("cuda_graph=True", "--cuda-graph")}
        in_python, as_flag = switches.get(name, (name, "--" + name.replace("_", "-")))
        return as_flag if self.names_flags else in_python

    def on(self, device: object) -> "Settings":
        return replace(self, device=str(device))

    def params(self) -> Params:
        """The settings that change what is measured, and so belong to a case's identity."""
        chosen: Params = {
            "threads": self.threads if self.threads != 1 else None,
            "cache": "cold" if self.cache == "cold" else None,
            "cuda_graph": self.cuda_graph,
        }
        return {name: value for name, value in chosen.items() if value}


def check_number(name: str, value: float | None, kind: type, least: float, most: float = math.inf) -> None:
    if value is not None and not (isinstance(value, kind) and math.isfinite(value) and least <= value <= most):
        noun = "a whole number" if kind is Integral else "a number"
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise BadInputError(f"{name} must be {noun} {limits}, not {value!r}")
