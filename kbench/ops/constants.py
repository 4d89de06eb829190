"""Reads and overrides the constants at the top level of a file, without running it. Imports no torch."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbench.errors import BadInputError, describe


def syntax_of(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInputError(f"cannot import {path}: {describe(error)}") from error


def is_kernelbench_problem(tree: ast.Module) -> bool:
    defined = {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    return {"Model", "get_inputs"} <= defined


def constant_names(tree: ast.Module) -> list[str]:
    return list(dict.fromkeys(name for statement in tree.body for name in _assigned_by(statement)))


def override_constants(values: Mapping[str, Any], tree: ast.Module) -> None:
    """Each assignment is followed by the new one, so constants that are computed from it follow too."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in _assigned_by(statement):
            if name in values:
                assignment = ast.parse(f"{name} = {values[name]!r}").body[0]
                body.append(ast.increment_lineno(assignment, statement.lineno - 1))
    tree.body = body


def _assigned_by(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]
