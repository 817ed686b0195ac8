"""Finding a project's folders of installed packages and build output, which suit only one system.

The host's and the sandbox's tools would each destroy what the other put there, so `--auto-private` gives the
sandbox its own.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

from keyvm.mcp.shell.host_git import ask_git
from keyvm.models.mounts import MAX_PATHS

_MAX_DEPTH = 4
_MAX_VISITED = 5000
# Any project may gain these at any time.
_AT_THE_TOP = (".venv", "node_modules")
# A folder that holds one of these files is such a folder, whatever its name.
_SIGNS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt"}


@dataclass(frozen=True)
class _Kind:
    folder: str
    manifests: tuple[str, ...]
    locks: tuple[str, ...] = ()


_KINDS = (
    _Kind(
        "node_modules",
        ("package.json",),
        ("package-lock.json", "yarn.lock", "pnpm-lock.yaml", "bun.lock", "bun.lockb"),
    ),
    _Kind(".venv", ("pyproject.toml", "Pipfile"), ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock")),
    _Kind(".tox", ("tox.ini", "tox.toml")),
    _Kind(".nox", ("noxfile.py",)),
    _Kind(".pixi", ("pixi.toml",), ("pixi.lock",)),
    _Kind("target", ("Cargo.toml",), ("Cargo.lock",)),
    _Kind(".build", ("Package.swift",), ("Package.resolved",)),
    _Kind("_build", ("mix.exs", "dune-project"), ("mix.lock",)),
    _Kind(".zig-cache", ("build.zig",)),
    _Kind(".stack-work", ("stack.yaml",)),
    _Kind(".terraform", (), (".terraform.lock.hcl",)),
)


def find_platform_folders(root: str, shared: Sequence[str], *, is_project: bool) -> list[str]:
    """Return paths relative to `root`, nearest first, whether or not the folders exist yet."""
    walks = [_walk(root, [""], _MAX_DEPTH), _walk(root, _tracked_packages(root), 1)]
    found = [
        path
        for path in _outermost(chain(_AT_THE_TOP if is_project else (), *walks))
        if path not in shared and _can_be_covered(os.path.join(root, path))
    ][:MAX_PATHS]
    tracked = _tracked_files(root, found)
    return [path for path in found if f"\0{path}/" not in tracked]


def _can_be_covered(path: str) -> bool:
    return not os.path.lexists(path) or (os.path.isdir(path) and not os.path.islink(path))


def _outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie in none of the others, nearest first."""
    unique = dict.fromkeys(paths)
    outer = (path for path in unique if not any(str(one) in unique for one in PurePosixPath(path).parents))
    return sorted(outer, key=lambda path: path.count("/"))


def _tracked_packages(root: str) -> list[str]:
    """Return the folders, at any depth, in which git tracks a manifest or a lock file."""
    patterns = [f":(glob)*/**/{name}" for kind in _KINDS for name in (*kind.manifests, *kind.locks)]
    listed = ask_git(root, "ls-files", "-z", "--recurse-submodules", "--", *patterns) or ""
    real_root = os.path.realpath(root)
    return [
        f"{folder}/"
        for folder in dict.fromkeys(map(os.path.dirname, listed.split("\0")[:-1]))
        if folder.isprintable()
        and "node_modules" not in folder.split("/")
        # The sandbox can stage a path and then put a link on the way to it.
        and os.path.realpath(os.path.join(root, folder)) == os.path.join(real_root, folder)
    ]


def _walk(root: str, starts: Sequence[str], levels: int) -> Iterator[str]:
    """Yield the platform folders that belong in the starting folders, or up to `levels` below them."""
    waiting = deque((prefix, levels) for prefix in starts)
    for _ in range(_MAX_VISITED):
        if not waiting:
            return
        prefix, levels_left = waiting.popleft()
        try:
            with os.scandir(os.path.join(root, prefix)) as entries:
                is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        except OSError:
            continue
        depth = prefix.count("/")
        if depth and _SIGNS & is_folder.keys():
            # CMake can also build among the sources, which the sandbox needs.
            if "CMakeLists.txt" not in is_folder:
                yield prefix.removesuffix("/")
            continue
        own = [kind.folder for kind in _KINDS if _is_wanted(kind, is_folder, depth)]
        yield from (prefix + name for name in own)
        if levels_left:
            below = (name for name in sorted(is_folder) if is_folder[name] and name.isprintable())
            skipped = (".git", "node_modules", *own)
            waiting += ((f"{prefix}{name}/", levels_left - 1) for name in below if name not in skipped)


def _is_wanted(kind: _Kind, names: dict[str, bool], depth: int) -> bool:
    """Tell whether the folder is needed. A deep manifest alone is mostly a member or a fixture."""
    has_manifest = any(name in names for name in kind.manifests)
    return any(name in names for name in kind.locks) or (has_manifest and (depth < 2 or kind.folder in names))


def _tracked_files(root: str, paths: Sequence[str]) -> str:
    """Return git's list with a NUL before each name. To the sandbox, covered files would look deleted."""
    return "\0" + (ask_git(root, "--literal-pathspecs", "ls-files", "-z", "--", *paths) or "")
