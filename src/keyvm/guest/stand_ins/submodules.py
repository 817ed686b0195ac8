"""Putting submodules back as they were before a `git submodule update` that was refused half way."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator

# It runs git with the given arguments, and returns the output.
Ask = Callable[..., str]


def empty_folder(folder: str) -> None:
    """Remove all that can be removed from a folder."""
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def _git_folders(modules: str) -> Iterator[str]:
    for folder, subfolders, files in os.walk(modules):
        if "HEAD" in files:
            subfolders.clear()
            yield folder


class Submodules:
    """The state of a work tree's submodules, and of theirs, at the time when this object is made."""

    def __init__(self, ask: Ask, top: str) -> None:
        self._ask = ask
        self._top = top
        self._head = self._read_head()
        self._settings = self._read_settings()
        self._modules = self._git("rev-parse", "--absolute-git-dir") + "/modules"
        self._git_folders = set(_git_folders(self._modules))
        entries = self._git("ls-files", "-sz").split("\0")
        paths = [os.path.join(top, one.partition("\t")[2]) for one in entries if one.startswith("160000 ")]
        self._present = [Submodules(ask, path) for path in paths if os.path.lexists(f"{path}/.git")]
        self._absent = [path for path in paths if not os.path.isdir(path) or not os.listdir(path)]

    def _git(self, *arguments: str) -> str:
        return self._ask("-C", self._top, *arguments).removesuffix("\n")

    def _read_head(self) -> str:
        return self._git("branch", "--show-current") or self._git("rev-parse", "HEAD")

    def _read_settings(self) -> set[str]:
        return set(
            self._git("config", "--local", "--name-only", "--get-regexp", r"^submodule\.").splitlines()
        )

    def restore(self) -> None:
        for path in self._absent:
            if os.path.lexists(f"{path}/.git"):
                empty_folder(path)
        for folder in set(_git_folders(self._modules)) - self._git_folders:
            shutil.rmtree(folder, ignore_errors=True)
        for name in self._read_settings() - self._settings:
            self._git("config", "--local", "--unset-all", name)
        if self._read_head() != self._head:
            self._git("checkout", "--quiet", self._head, "--")
        for submodule in self._present:
            submodule.restore()
