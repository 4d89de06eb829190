"""A folder of KernelBench problems, and the candidate files that belong to each. Imports no torch."""

import contextlib
import re
from pathlib import Path

from kbench.errors import BadInputError
from kbench.ops.constants import constant_names, syntax_of

_GENERATED_NAME = re.compile(r"level_\d+_problem_(\d+)_sample_\d+_kernel")  # as KernelBench's own runs name them


def problems_in(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("*.py") if not file.name.startswith("_")]
    if not files:
        raise BadInputError(f"{folder} holds no .py file")
    return sorted(files, key=lambda file: (_number_of(file) or 0, file.name))


def candidates_for(problem: Path, folder: Path) -> list[Path]:
    """Those with the problem's file name, or with its number in a generated name."""
    return [file for file in sorted(folder.glob("*.py")) if _belongs(file, problem)]


def settable_names(problem: Path) -> set[str]:
    with contextlib.suppress(BadInputError):  # its own run will report that
        return {*constant_names(syntax_of(problem)), "dtype"}
    return set()


def _belongs(candidate: Path, problem: Path) -> bool:
    generated = _GENERATED_NAME.fullmatch(candidate.stem)
    return int(generated[1]) == _number_of(problem) if generated else candidate.name == problem.name


def _number_of(problem: Path) -> int | None:
    start = re.match(r"\d+", problem.stem)
    return int(start[0]) if start else None
