"""Asks the host's git about a project."""

import os
import subprocess
from pathlib import Path

_SECONDS = 10
# Reading the index runs the program that this setting names, and an unprotected sandbox can set it.
_NO_PROGRAMS = ("-c", "core.fsmonitor=false")


def ask_git(folder: Path | str, *arguments: str) -> str | None:
    """Return git's output, or None if it fails, as it does outside a repository."""
    try:
        done = subprocess.run(
            ["git", *_NO_PROGRAMS, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


def is_git_folder(folder: str) -> bool:
    return all(os.path.exists(os.path.join(folder, name)) for name in ("HEAD", "objects", "refs"))


def repository_outside(project: Path) -> Path | None:
    """Return the git folder that a linked worktree or a submodule keeps outside of itself.

    A downloaded `.git` file could name any repository of the user's, so that must name the project in turn.
    """
    if not (project / ".git").is_file():
        return None
    if not (answer := ask_git(project, "rev-parse", "--absolute-git-dir", "--git-common-dir")):
        return None
    own, common = ((project / line).resolve() for line in answer.split("\n")[:2])
    if own == common:
        named = ask_git(project, "config", "--file", str(own / "config"), "core.worktree")
        is_ours = named and (own / named.removesuffix("\n")).resolve() == project
    else:
        pointer = own / "gitdir"
        named = os.fsdecode(pointer.read_bytes()) if pointer.is_file() else ""
        is_ours = own.parent.parent == common and (own / named.rstrip("\r\n")).resolve() == project / ".git"
    return common if is_ours else None
