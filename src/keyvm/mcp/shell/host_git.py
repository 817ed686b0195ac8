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
