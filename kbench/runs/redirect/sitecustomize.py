"""Python imports this at start-up in the commands of `kbench ab --git` and `kbench bisect`.

An editable install points at the user's own tree. This sends each import from there to the temporary worktree.
It runs under whichever Python the command uses, so it imports nothing of kbench.
"""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_ORIGINAL, _WORKTREE = Path(os.environ["KBENCH_ORIGINAL_TREE"]), Path(os.environ["KBENCH_WORKTREE"])


class _WorktreeFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location:
            return spec
        origin = Path(spec.origin or "").resolve()
        if not origin.is_relative_to(_ORIGINAL) or origin.is_relative_to(_WORKTREE) or _is_installed(origin):
            return spec
        moved = _WORKTREE / origin.relative_to(_ORIGINAL)
        folder = moved.parent.parent if moved.stem == "__init__" else moved.parent
        if found := PathFinder.find_spec(name, [str(folder)]):
            return found
        raise ModuleNotFoundError(
            f"{name} is in your tree, but this revision does not have it, or has not built it", name=name
        )


def _is_installed(origin: Path) -> bool:
    """Part of a virtual environment, or of an interpreter, that is kept inside the repository."""
    if {"site-packages", "dist-packages"} & set(origin.relative_to(_ORIGINAL).parts):
        return True
    prefix = Path(sys.base_prefix).resolve()
    return prefix.is_relative_to(_ORIGINAL) and origin.is_relative_to(prefix)


def _refuse_the_users_scripts() -> None:
    """Scripts and tests are not imported by name. One in the user's tree would run the same code for every commit."""
    for argument in sys.argv:
        name = argument.partition("::")[0]
        if not name or name.startswith("-") or not os.path.exists(name):  # noqa: PTH110  never raises
            continue
        path = Path(name).resolve()
        if not path.is_relative_to(_ORIGINAL) or path.is_relative_to(_WORKTREE) or _is_installed(path):
            continue
        twin = _WORKTREE / path.relative_to(_ORIGINAL)
        holds_code = any(twin.rglob("*.py")) if twin.is_dir() else twin.suffix == ".py" and twin.exists()
        if holds_code:
            print(f"{name} is in your own tree, and not the commit's; name it by a relative path", file=sys.stderr)
            os._exit(2)  # Python reports a SystemExit from here as its own crash


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = PathFinder.find_spec("sitecustomize", others)
    origin = Path(spec.origin or "") if spec else Path()
    if origin.name == "sitecustomize.py" and origin.parent.name != "redirect":
        runpy.run_path(str(origin))


_refuse_the_users_scripts()
_run_shadowed_sitecustomize()
sys.meta_path.insert(0, _WorktreeFinder())
sys.kbench_redirects_imports = True  # type: ignore[attr-defined]
