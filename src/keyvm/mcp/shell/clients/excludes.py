"""Keeps a set-up that names this computer's paths out of git, through the repository's own ignore list."""

import re
from collections.abc import Sequence
from pathlib import Path

from keyvm.mcp.shell.clients.files import Change
from keyvm.mcp.shell.host_git import ask_git


def exclude_untracked(project: Path, names: Sequence[str]) -> Change | None:
    """Return the change to `.git/info/exclude` that covers those of the files that git does not know."""
    place = ask_git(project, "rev-parse", "--git-path", "info/exclude", "--show-prefix")
    if place is None:
        return None
    name, prefix = place.split("\n")[:2]
    known = (ask_git(project, "ls-files", "-z", "--", *names) or "").split("\0")
    known += (ask_git(project, "check-ignore", "--", *names) or "").splitlines()
    patterns = ["/" + re.sub(r"[\\*?\[]", r"\\\g<0>", prefix + one) for one in names if one not in known]
    path = project / name
    before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    lines = [f"{pattern}\n" for pattern in patterns if pattern not in before.splitlines()]
    if not lines:
        return None
    ending = "\n" if before and not before.endswith("\n") else ""
    return Change(path, name, before, before + ending + "".join(lines))
