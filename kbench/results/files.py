"""The result file: docs/results.md describes it."""

import codecs
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbench.errors import BadInputError, KbenchError
from kbench.files import PathLike, write_whole
from kbench.results.environment import Environment
from kbench.results.result import Result

SCHEMA_VERSION = 1


class _Header(msgspec.Struct):
    schema_version: int


class _ResultFile(_Header):
    environment: Environment
    results: list[Result]


def encode_results(results: Sequence[Result]) -> bytes:
    """The file's content. The first environment heads it; a result keeps its own only where that differs."""
    for result in results:
        _check_finite(result)
    shared = next((result.environment for result in results if result.environment), Environment())
    entries = [
        msgspec.structs.replace(result, environment=None) if result.environment == shared else result
        for result in results
    ]
    return msgspec.json.encode(_ResultFile(SCHEMA_VERSION, shared, entries)) + b"\n"


def decode_results(content: bytes, source: PathLike) -> list[Result]:
    """The results in a file's content, each with its environment."""
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(content, type=_Header).schema_version
        if version > SCHEMA_VERSION:
            raise BadInputError(
                f"{source} has schema version {version}, and this kbench reads up to {SCHEMA_VERSION}; upgrade kbench"
            )
        file = msgspec.json.decode(content, type=_ResultFile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInputError(f"{source} is not a whole kbench result file: {error}") from error
    for result in file.results:
        result.environment = result.environment or file.environment
    return file.results


def write_results(path: PathLike, results: Sequence[Result]) -> None:
    write_whole(path, encode_results(results))


def read_results(path: PathLike) -> list[Result]:
    try:
        return decode_results(Path(path).read_bytes(), path)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error


def _check_finite(result: Result) -> None:
    """JSON has no NaN: it would be written as null, and the file would not open again."""
    series = [(name, [value]) for name, value in result.metrics.items()] + list(result.samples.items())
    for name, values in series:
        if not all(map(math.isfinite, values)):
            raise KbenchError(f"{result.name}: {name} is not a finite number")
