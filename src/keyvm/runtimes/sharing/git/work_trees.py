"""A work tree's git folders, and the files in the tree that the host's settings make git run or obey."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import config
from keyvm.runtimes.sharing.git.config import Setting
from keyvm.runtimes.sharing.rules import Paths, is_within

_MAX_INCLUDE_DEPTH = 10
# This stands for a work tree that the repository may get later.
ANY_TREE = "/dev/null/tree"
_FRESH_SECONDS = 1
_MAX_REMEMBERED = 1000
_RUNS_A_PROGRAM = re.compile(
    r"core\.(fsmonitor|editor|pager|sshcommand|askpass|gitproxy|alternaterefscommand)|sequence\.editor"
    r"|diff\.external|interactive\.difffilter|pager\..*|gpg\..*(program|command)|credential\..*helper"
    r"|(filter|diff|merge|hook|trailer)\.\*\.(clean|smudge|process|command|cmd|textconv|driver)"
)
# A hook that names one of these programs runs what their files say.
_HOOK_MANAGERS = {
    b"pre-commit-config": (".pre-commit-config.yaml", ".pre-commit-config.yml"),
    b"lefthook": (
        ".lefthook",
        ".lefthook-local",
        *(
            f"{dot}lefthook{local}.{kind}"
            for dot in ("", ".", ".config/")
            for local in ("", "-local")
            for kind in ("yml", "yaml", "toml", "json")
        ),
    ),
}
_HOOKS = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push reference-transaction pre-auto-gc
    post-rewrite sendemail-validate post-index-change"""


def _read(path: str) -> bytes:
    """Read one of the host's own files, following links."""
    with contextlib.suppress(OSError, ValueError):
        return host_files.read(os.path.realpath(path), config.MAX_BYTES)
    return b""


def _follow(pointer: str, prefix: str = "") -> str | None:
    text = os.fsdecode(_read(pointer)).rstrip("\r\n")
    if not text.startswith(prefix) or text == prefix or "\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(pointer), text.removeprefix(prefix)))


def git_folder_of(work_tree: str) -> str:
    return _follow(f"{work_tree}/.git", "gitdir: ") or os.path.realpath(f"{work_tree}/.git")


def common_folder_of(git_folder: str) -> str:
    """Return the git folder whose settings, hooks, objects and branches a worktree shares."""
    above, nest = os.path.split(os.path.dirname(git_folder))
    # Git writes `commondir` last, and the answer must not change with that.
    return _follow(f"{git_folder}/commondir") or (above if nest == "worktrees" else git_folder)


def work_tree_of(git_folder: str) -> str | None:
    if os.path.basename(git_folder) == ".git":
        return os.path.dirname(git_folder)
    if os.path.dirname(git_folder).endswith("/worktrees") and (git_file := _follow(f"{git_folder}/gitdir")):
        return os.path.dirname(git_file)
    named = config.last_value([one for one, _ in _settings(f"{git_folder}/config")], "core.worktree")
    return os.path.realpath(os.path.join(git_folder, named)) if named else None


def _settings(path: str, depth: int = 0) -> Iterator[tuple[Setting, str | None]]:
    """Yield each setting, with the file that it includes. An include counts whatever its condition is."""
    with contextlib.suppress(ValueError):
        for setting in config.parse(_read(path)):
            included = None
            if setting.pattern in ("include.path", "includeif.*.path") and setting.value:
                included = os.path.join(os.path.dirname(path), os.path.expanduser(setting.value))
            yield setting, included
            if included and depth < _MAX_INCLUDE_DEPTH:
                yield from _settings(included, depth + 1)


def _config_files(git_folder: str) -> list[str]:
    user_folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [
        os.environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig",
        f"{user_folder}/git/config",
        os.environ.get("GIT_CONFIG_GLOBAL") or os.path.expanduser("~/.gitconfig"),
        f"{common_folder_of(git_folder)}/config",
        f"{git_folder}/config.worktree",
    ]


def settings_of(git_folder: str) -> list[Setting]:
    """Return the settings of all the files that the host's git reads for this repository."""
    return [setting for file in _config_files(git_folder) for setting, _ in _settings(file)]


def named_paths(work_tree: str, git_folder: str) -> list[str]:
    """Return the hooks, programs and included files that git would use in this work tree."""
    paths = []
    hook_folders = []
    for setting, included in (found for file in _config_files(git_folder) for found in _settings(file)):
        value = setting.value or ""
        if included:
            paths.append(included)
        elif setting.name == "core.hookspath" and value:
            folder = os.path.normpath(os.path.join(work_tree, os.path.expanduser(value)))
            # husky's generated hooks, in `_`, run those of the folder above.
            hook_folders += [folder, os.path.dirname(folder)] if folder.endswith("/_") else [folder]
        elif _RUNS_A_PROGRAM.fullmatch(setting.pattern):
            paths += _scripts_in(value, work_tree)
    for folder in hook_folders:
        paths += [f"{folder}/{name}" for name in _HOOKS.split()] if is_within(work_tree, folder) else [folder]
    for folder in (f"{common_folder_of(git_folder)}/hooks", *hook_folders):
        paths += _behind_hooks(folder, work_tree)
    return with_link_targets(paths)


def runs_files_of_its_tree(git_folder: str) -> bool:
    """Tell whether giving the repository another work tree would give git other programs to run."""
    return any(is_within(path, ANY_TREE) for path in named_paths(ANY_TREE, git_folder))


def _scripts_in(command: str, work_tree: str) -> Iterator[str]:
    for word in re.findall(r"""[^\s'"!;|&<>()=`]+""", command):
        path = os.path.join(work_tree, os.path.expanduser(word))
        if not os.path.isdir(path) and ("/" in word or ("." in word and os.path.isfile(path))):
            yield path


def _behind_hooks(folder: str, work_tree: str) -> Iterator[str]:
    for hook in (f"{folder}/{name}" for name in _HOOKS.split()):
        if os.path.islink(hook):
            yield os.path.realpath(hook)
        text = _read(hook) if host_files.exists(hook) else b""
        for sign, files in _HOOK_MANAGERS.items():
            if sign in text:
                yield from (f"{work_tree}/{name}" for name in files)


def with_link_targets(paths: list[str]) -> list[str]:
    """Return the paths along with their targets, since a rule for a link must cover both."""
    return sorted({form for path in paths for form in (os.path.normpath(path), os.path.realpath(path))})


@dataclass(frozen=True)
class WorkTree:
    path: str
    git_folder: str
    common_folder: str
    protected: Paths
    read_at: float
    config_changed_at: int


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0


class WorkTrees:
    """A short-lived cache of work trees, since the host may change its settings at any time."""

    def __init__(self) -> None:
        self._known: dict[str, WorkTree] = {}

    def forget(self) -> None:
        self._known.clear()

    def around(self, path: str) -> list[WorkTree]:
        """Return the work trees that hold the path, innermost first."""
        found = []
        while path := path.rpartition("/")[0]:
            if host_files.exists(f"{path}/.git"):
                found.append(self.get(path))
        return found

    def get(self, path: str) -> WorkTree:
        known = self._known.get(path)
        if (
            known
            and known.config_changed_at
            and time.monotonic() < known.read_at + _FRESH_SECONDS
            and known.config_changed_at == _changed_at(f"{known.common_folder}/config")
        ):
            return known
        if len(self._known) >= _MAX_REMEMBERED:
            self.forget()
        git_folder = git_folder_of(path)
        common = common_folder_of(git_folder)
        changed_at = _changed_at(f"{common}/config")
        protected = Paths(named_paths(path, git_folder))
        self._known[path] = WorkTree(path, git_folder, common, protected, time.monotonic(), changed_at)
        return self._known[path]
