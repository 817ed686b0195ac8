"""The shell scripts that pass most calls straight to the real program, and the rest to Python."""

import contextlib
import json
import os
import shlex
from collections.abc import Sequence

FOLDER = "/run/keyvm/bin"
SETTINGS = "/run/keyvm/stand-ins.json"
_SCRIPT = """#!/bin/sh
set -f
IFS=:
for folder in $PATH; do
    [ "$folder" != {own} ] && [ -x "$folder/{name}" ] && break
done
for word; do
    case $word in {patterns})
        exec {python} -I -S -X utf8 -m keyvm.guest.stand_ins.{name} "$folder/{name}" "$@"
    esac
done
exec "$folder/{name}" "$@"
"""
_GIT_WORDS = "clean|stash|apply|mv|clone|submodule|worktree|remote|--bare|--autostash"


def _write(path: str, text: str, mode: int) -> None:
    with open(f"{path}.new", "w", errors="surrogateescape") as file:
        file.write(text)
    os.chmod(f"{path}.new", mode)
    os.rename(f"{path}.new", path)


class StandIns:
    def __init__(self, python: Sequence[str]) -> None:
        self._python = shlex.join(python)
        self._settings: dict[str, list[str]] = {"private": [], "protected": []}
        self._awaits_git = False

    @property
    def folders(self) -> list[str]:
        """Return the folders that come first on the PATH."""
        return [FOLDER] if any(self._settings.values()) else []

    def configure(self, private: list[str], protected: list[str]) -> None:
        if self._settings == (settings := {"private": private, "protected": protected}):
            return
        self._settings = settings
        for name in ("rm", "git"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{FOLDER}/{name}")
        self._awaits_git = bool(private or protected)
        os.makedirs(FOLDER, exist_ok=True)
        _write(SETTINGS, json.dumps(settings), 0o644)
        if names := sorted({shlex.quote(os.path.basename(path)) for path in private}):
            self._install("rm", "|".join(f"*{name}|*{name}/" for name in names))

    def refresh(self) -> None:
        """Install the stand-in for git once git exists. Before that, it would mislead a search for git."""
        if self._awaits_git and any(map(os.path.exists, ("/usr/bin/git", "/usr/local/bin/git"))):
            self._awaits_git = False
            self._install("git", _GIT_WORDS)

    def _install(self, name: str, patterns: str) -> None:
        script = _SCRIPT.format(own=FOLDER, name=name, patterns=patterns, python=self._python)
        _write(f"{FOLDER}/{name}", script, 0o755)


def read_settings() -> tuple[list[str], list[str]]:
    """Return the private folders and the protected mounts."""
    with open(SETTINGS) as file:
        settings = json.load(file)
    return settings["private"], settings["protected"]
