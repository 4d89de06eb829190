"""What one process of `kbench ops` is to run. Imports no torch."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.results.result import Params
from kbench.timing.settings import Settings

BUILT_IN = ("gemm", "attention", "softmax", "layer_norm", "rms_norm", "conv2d", "cross_entropy", "copy")
PHASES = {"forward": ("forward",), "backward": ("backward",), "both": ("forward", "backward")}
COMPILED = "compile"
# A table has many rows, and the device stays warm from one to the next.
WARMUP_MS, BUDGET_MS = 25, 100


@dataclass(frozen=True, kw_only=True)
class OpsJob:
    target: str  # a built-in name, FILE.py or FILE.py:benchmark
    timing: Settings
    mode: str = "forward"
    overrides: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # values by axis
    tolerance: float | None = None
    vary_inputs: bool = True
    with_compile: bool | None = None  # by default, for the built-in families
    candidate_file: str | None = None  # FILE.py or FILE.py:function; it takes the place of all other candidates

    def __post_init__(self) -> None:
        if self.mode not in PHASES:
            raise BadInputError(f"mode must be one of {', '.join(PHASES)}, not {self.mode!r}")
        if self.timing.cuda_graph and self.mode != "forward":
            raise BadInputError(f"{self.timing.option('cuda_graph')} can time only the forward pass")


class PlannedRow(msgspec.Struct):
    """What identifies a lineup's rows, less the candidate."""

    name: str
    params: Params

    def params_of(self, candidate: str) -> Params:
        return {**self.params, "candidate": candidate}


def split_location(location: str) -> tuple[Path, str | None]:
    """FILE.py:name, or the file alone."""
    file, colon, name = location.rpartition(".py:")
    return (Path(f"{file}.py"), name) if colon else (Path(location), None)


def candidate_name(location: str) -> str:
    return split_location(location)[0].stem


def parse_overrides(texts: Sequence[str]) -> dict[str, list[Any]]:
    """From texts such as rows=8,16 and shape=(4,8),(8,8). One text may go on to a further name=value."""
    overrides: dict[str, list[Any]] = {}
    for text in texts:
        name = ""
        for piece in _split_outside_brackets(text):
            start, equals, rest = (part.strip() for part in piece.partition("="))
            if equals and start.isidentifier():
                if start in overrides:
                    raise BadInputError(f"--set gives {start} twice; list its values once, as in {start}=8,16")
                name, piece = start, rest
            if not name or not piece.strip():
                raise BadInputError(f"--set {text}: write a name and its values, as in rows=8,16")
            overrides.setdefault(name, []).append(_literal(piece.strip()))
    return overrides


def _split_outside_brackets(text: str) -> list[str]:
    pieces, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return pieces


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
