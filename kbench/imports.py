"""Imports made at run time: kbench's own heavy modules, extras, and users' code."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kbench.errors import BadInputError, describe


def lazy_attributes(package: str, /, **module_of: str) -> Callable[[str], Any]:
    """A module `__getattr__` that imports each name on first use, so that torch loads only when needed.

    Each name is given its "module", or "module:name" if it has another name there.
    """

    def get(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module_name, _, own_name = module_of[name].partition(":")
        module = importlib.import_module(f"{package}.{module_name}")
        return module if name == module_name else getattr(module, own_name or name)

    return get


def require_extra(extra: str, *modules: str) -> None:
    """Say how to install `extra` if any of its `modules` is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise BadInputError(f"{module} is not installed; in kbench's folder, run: pip install '.[{extra}]'")


def load_callable(reference: str) -> Callable[..., Any]:
    """The function that `file.py:function` or `package.module:function` names."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise BadInputError(f"{reference!r} is not of the form package.module:function or file.py:function")
    function = getattr(load_module(location), name, None)
    if not callable(function):
        raise BadInputError(f"{location} has no function {name!r}")
    return function


def load_module(location: str, edit: Callable[[ast.Module], None] | None = None) -> ModuleType:
    """A user's file.py or package.module. `edit` changes a file's syntax tree before it runs."""
    try:
        return _import_file(Path(location), edit) if location.endswith(".py") else _import_module(location)
    except Exception as error:
        raise BadInputError(f"cannot import {location}: {describe(error)}") from error


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())  # as `python -m` does; an installed command would not look here
    return importlib.import_module(name)


def _import_file(path: Path, edit: Callable[[ast.Module], None] | None) -> ModuleType:
    path = path.resolve(strict=True)
    _search_first(path.parent)  # as `python file.py` does, so that it finds its neighbours
    # The prefix keeps a file called, say, random.py from replacing the module of that name.
    name = f"kbench_user_{path.stem.replace('.', '_')}"
    while name in sys.modules and sys.modules[name].__file__ != str(path):  # a namesake from another folder
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if edit:
        tree = ast.parse(path.read_bytes(), path)
        edit(tree)
        exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
    else:
        spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
