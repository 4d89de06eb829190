"""Checkouts of a repository's commits, in a temporary folder. The user's repository is only read."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kbench.errors import BadInputError
from kbench.git import GitError, git, resolve_commit
from kbench.runs.process import Command

_REDIRECT_FOLDER = Path(__file__).parent / "redirect"
_PATH_CHARACTER = r"""[^\s'"`;&|:,()<>]"""  # in a shell line


class Worktrees:
    def __init__(self, folder: Path) -> None:
        try:
            self._original = Path(git("rev-parse", "--show-toplevel")).resolve()
        except GitError as error:
            raise BadInputError(f"run this inside a git repository ({error})") from error
        self._folder, self._count = folder, 0
        # A clone that borrows the objects: `git worktree` in the user's repository would leave entries there.
        self.clone = folder / "clone"
        git("clone", "--quiet", "--shared", "--no-checkout", self._original, self.clone)

    def resolve(self, revision: str) -> str:
        if commit := resolve_commit(revision):
            return commit
        raise BadInputError(f"{revision} is not a commit of this repository")

    def describe(self, commit: str) -> str:
        return git("show", "--no-patch", "--format=%h %s", commit, folder=self.clone)

    @contextlib.contextmanager
    def command_at(self, commit: str, line: str, timeout_s: float | None) -> Iterator[Command]:
        """`line`, set to run on that commit's code, from the folder that matches the current one."""
        self._count += 1
        tree = self._folder / f"tree{self._count:04}"  # paths of equal length give equal memory layouts
        git("worktree", "add", "--quiet", "--detach", tree, commit, folder=self.clone)
        folder = tree / Path.cwd().resolve().relative_to(self._original)
        folder.mkdir(parents=True, exist_ok=True)
        # The worktree also goes before any installed copy of the project.
        search_path = [_REDIRECT_FOLDER, tree / "src", tree, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, search_path)),
            "KBENCH_ORIGINAL_TREE": str(self._original),
            "KBENCH_WORKTREE": str(tree),
        }
        yield Command(self._pointing_into(tree, line), folder, environment, timeout_s)
        shutil.rmtree(tree, ignore_errors=True)

    def _pointing_into(self, tree: Path, line: str) -> str:
        """`line`, with each absolute path of a tracked file or folder moved from the user's tree to `tree`."""

        def moved(found: re.Match[str]) -> str:
            relative = os.path.normpath(f".{found[1]}")
            if relative.startswith(".."):
                return found[0]
            is_tracked = (tree / relative).exists() or git("ls-files", "--", relative, folder=self._original)
            return f"{tree}{found[1]}" if is_tracked else found[0]

        root = re.escape(str(self._original))
        return re.sub(rf"(?<![\w./-]){root}((?:/{_PATH_CHARACTER}*)?)(?!{_PATH_CHARACTER})", moved, line)


@contextlib.contextmanager
def worktrees() -> Iterator[Worktrees]:
    with tempfile.TemporaryDirectory(prefix="kbench-", ignore_cleanup_errors=True) as folder:
        yield Worktrees(Path(folder).resolve())
