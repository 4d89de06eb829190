"""Runs git."""

import os
import re
import subprocess
from pathlib import Path

from kbench.errors import KbenchError

# Inside a git hook these point at the user's repository, whichever folder a command runs in.
_LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


class GitError(KbenchError):
    pass


def without_git_location() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATING_VARIABLES}


def git(*arguments: str | Path, folder: Path | None = None, accepted_statuses: tuple[int, ...] = (0,)) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env={**without_git_location(), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            check=False,
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from error
    if done.returncode not in accepted_statuses:
        raise GitError(f"git {arguments[0]}: {(done.stderr or done.stdout).strip()}")
    return done.stdout.rstrip("\n")


def resolve_commit(revision: str) -> str | None:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except GitError:
        return None


def commits_oldest_first() -> list[str]:
    """Those of the working folder's branch; none outside a repository, or in a clone that lacks its history."""
    try:
        if git("rev-parse", "--is-shallow-repository") == "true":
            return []
        return git("rev-list", "--topo-order", "--reverse", "HEAD").split()
    except GitError:
        return []


def first_parents(commit: str) -> list[str]:
    """`commit` and its ancestors along first parents, newest first; none if git does not know it."""
    try:
        return git("rev-list", "--first-parent", "--end-of-options", commit, "--").split()
    except GitError:
        return []


def repository_name() -> str | None:
    """The origin's owner/name, without its host or any credentials."""
    try:
        match = re.search(r"[@/][^/]+[:/]([\w.-]+/[\w.-]+?)(\.git)?/?$", url := git("remote", "get-url", "origin"))
    except GitError:
        return None
    return match[1] if match and ":" in url else None
