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


_shadowed = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if Path(entry) != Path(__file__).parent])
if (
    _shadowed
    and _shadowed.origin
    and Path(_shadowed.origin).name == "sitecustomize.py"
    and "redirect" not in _shadowed.origin
):
    runpy.run_path(_shadowed.origin)
sys.meta_path.insert(0, _WorktreeFinder())
sys.kbench_redirects_imports = True  # type: ignore[attr-defined]
