"""What a sweep runs, read from a TOML grid or from a file of commands."""

import hashlib
import itertools
import math
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kbench.errors import BadInputError, blaming
from kbench.results.result import params_text

MAX_RUNS = 100_000
_MAX_FILE_BYTES = 10_000_000
_DEFAULT_REPEATS, _DEFAULT_TIMEOUT_S = 3, 1800

# From a command's words and further options by name, to checked arguments for `kbench`.
Validator = Callable[[Sequence[str], Mapping[str, Any]], list[str]]
Value = bool | int | float | str | list[int | float | str]


class _Grid(msgspec.Struct, forbid_unknown_fields=True):
    command: str
    repeats: Annotated[int, msgspec.Meta(ge=1)] = _DEFAULT_REPEATS
    timeout_s: Annotated[float, msgspec.Meta(gt=0)] = _DEFAULT_TIMEOUT_S
    metrics: list[str] = []
    options: dict[str, Value] = {}
    grid: dict[str, Annotated[list[Value], msgspec.Meta(min_length=1)]] = {}


@dataclass(frozen=True)
class Point:
    arguments: tuple[str, ...]
    coordinates: Mapping[str, Any] = field(compare=False)

    @property
    def label(self) -> str:
        return params_text(self.coordinates)

    @property
    def keeps_to_cpu(self) -> bool:
        words = " ".join(self.arguments).replace("_", "-").replace("=", " ")
        return any(sign in words for sign in ("nbit-cpu", "--use-cpu", "--device cpu")) or self.arguments[0] == "llm"


@dataclass(frozen=True)
class Job:
    point: Point
    repeat: int

    @property
    def id(self) -> str:
        return f"{hashlib.sha256(shlex.join(self.point.arguments).encode()).hexdigest()[:16]}-{self.repeat}"


@dataclass(frozen=True)
class Sweep:
    points: list[Point]
    repeats: int = _DEFAULT_REPEATS
    timeout_s: float = _DEFAULT_TIMEOUT_S
    metrics: Sequence[str] = ()

    def jobs(self) -> list[Job]:
        return [Job(point, repeat) for point in self.points for repeat in range(self.repeats)]

    def check_size(self) -> None:
        _check_count(len(self.points) * self.repeats)


def read_sweep(path: Path, validate: Validator) -> Sweep:
    with blaming(str(path)):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise BadInputError(f"it is over {_MAX_FILE_BYTES:,} bytes, the limit for a sweep")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadInputError(f"it is not UTF-8 text (byte {error.start:,})") from error
        return _read_grid(text, validate) if path.suffix.lower() == ".toml" else _read_commands(text, validate)


def _read_grid(text: str, validate: Validator) -> Sweep:
    try:
        document = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
        grid = msgspec.convert(document, _Grid)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise BadInputError(str(error)) from error
    names = [name.lstrip("-").replace("_", "-") for name in (*grid.options, *grid.grid)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BadInputError(f"{repeated[0]} is given twice")
    _check_count(math.prod(map(len, grid.grid.values())))
    words = _command_words(grid.command)
    points = []
    for values in itertools.product(*grid.grid.values()):
        coordinates = dict(zip(grid.grid, values, strict=True))
        points.append(
            Point(tuple(validate(words, grid.options | coordinates)), coordinates or {"command": grid.command})
        )
    return Sweep(list(dict.fromkeys(points)), grid.repeats, grid.timeout_s, grid.metrics)


def _read_commands(text: str, validate: Validator) -> Sweep:
    points, command = [], ""
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        command += line.rstrip().removesuffix("\\")
        if line.rstrip().endswith("\\") and not command.lstrip().startswith("#"):
            continue
        with blaming(f"line {number}"):
            if words := _command_words(command):
                points.append(Point(tuple(validate(words, {})), {"command": shlex.join(words)}))
        command = ""
    if not points:
        raise BadInputError("it holds no command")
    return Sweep(list(dict.fromkeys(points)))


def _command_words(line: str) -> list[str]:
    """kbench's arguments, from a line that may start with `kbench`, or with Python and a benchmark script."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise BadInputError(str(error).lower()) from error
    if words and "=" in words[0]:
        raise BadInputError(f"set {words[0].partition('=')[0]} for the whole sweep; a line cannot set a variable")
    while words and (
        Path(words[0]).name.startswith("python") or words[0] in ("-m", "kbench") or words[0].endswith(".py")
    ):
        if Path(words.pop(0)).name == "models.py":
            return ["model", *words]
    return ["embeddings", *words] if words and words[0].startswith("nbit") else words


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise BadInputError(f"the sweep has {runs:,} runs, and the limit is {MAX_RUNS:,}")
