"""Finding the git folder that a path is in, and what the file at that path means to git.

A guest can make a git folder only under a name that marks it as one from the start: `.git`, `NAME.git`, or a
folder in one of those. So no file is ever written under loose rules and read by git later.
"""

import enum
import os
import re
from typing import NamedTuple

from keyvm.runtimes.sharing.host_files import exists
from keyvm.runtimes.sharing.rules import fold


class Role(enum.Enum):
    # Git takes no instructions from it.
    DATA = enum.auto()
    # The next version of another file, while it is written.
    LOCK = enum.auto()
    # A hook, or a remote in the format of 2005.
    SEALED = enum.auto()
    SAMPLE = enum.auto()
    # An object, a pack or a cache of them, in a repository that has programs in its work tree.
    OBJECT = enum.auto()
    # The content of all the rest is judged.
    CONFIG = enum.auto()
    INDEX = enum.auto()
    REF = enum.auto()
    # Another file of such a repository that git can read as a ref, such as ORIG_HEAD.
    PSEUDO_REF = enum.auto()
    GIT_FILE = enum.auto()
    COMMONDIR = enum.auto()
    ALTERNATES = enum.auto()
    TODO = enum.auto()
    STRATEGY = enum.auto()
    SEQUENCER_OPTIONS = enum.auto()
    APPLY_OPTIONS = enum.auto()
    RERERE = enum.auto()

    @property
    def is_judged(self) -> bool:
        return self not in (Role.DATA, Role.LOCK, Role.SEALED, Role.SAMPLE, Role.OBJECT)


# Git gives a meaning to all that is below these folders. Any other may be a submodule's git folder.
_OWN_FOLDERS = {
    "hooks", "refs", "logs", "objects", "rebase-merge", "rebase-apply", "sequencer", "remotes", "branches",
}  # fmt: skip
# The name of a submodule or worktree follows these.
_NESTS = ("modules", "worktrees")
_ROLES = {
    Role.SAMPLE: r"hooks/[^/]+\.sample",
    Role.SEALED: r"(hooks|remotes|branches)/.+",
    Role.LOCK: r".+\.lock|packed-refs\.new",
    Role.CONFIG: r"config(\.worktree)?",
    Role.INDEX: r"index|index\.stash\.\d+|sharedindex\.[0-9a-f]+",
    Role.REF: r"head|packed-refs|refs/.+",
    Role.COMMONDIR: r"commondir",
    Role.ALTERNATES: r"objects/info/alternates",
    Role.TODO: r"rebase-merge/git-rebase-todo|sequencer/todo",
    Role.STRATEGY: r"rebase-(merge|apply)/strategy",
    Role.SEQUENCER_OPTIONS: r"sequencer/opts",
    Role.APPLY_OPTIONS: r"rebase-apply/apply-opt",
    Role.RERERE: r"merge_rr",
}
_ROLE = re.compile("|".join(f"(?P<{role.name}>{form})" for role, form in _ROLES.items()), re.DOTALL)
_OBJECT = re.compile(
    r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/(.*\.(pack|idx|rev)|multi-pack-index.*)"
    r"|info/commit-graph(s/(commit-graph-chain|.*\.graph))?)",
    re.DOTALL,
)
# Git looks for the ref `main` in `.git/main` first, so any file counts whose name is not git's own.
_NO_REF = re.compile(
    r"(worktrees/[^/]+/)?"
    r"((objects|logs|lfs|modules|reftable|rr-cache|rebase-merge|rebase-apply|sequencer)(/.*)?"
    r"|(commit|tag|notes)_editmsg|(merge|squash)_msg|sharedindex_\w+)",
    re.DOTALL,
)
_MARKERS = ("HEAD", "objects", "refs", "commondir")


class GitPath(NamedTuple):
    folder: str
    # The rest of the path, folded.
    inside: str

    @property
    def role(self) -> Role:
        match = _ROLE.fullmatch(self.inside)
        return Role[match.lastgroup] if match and match.lastgroup else Role.DATA


def role_beside_programs(inside: str) -> Role:
    """Return the role of what is otherwise data, in a repository that has programs in its work tree."""
    if _OBJECT.fullmatch(inside):
        return Role.OBJECT
    if inside == "info/grafts":
        return Role.SEALED
    return Role.PSEUDO_REF if inside == "logs/refs/stash" or not _NO_REF.fullmatch(inside) else Role.DATA


def is_git_folder(folder: str, with_name: str = "") -> bool:
    """Tell whether git takes the folder for a repository, or would once it had an entry of that name."""

    def has(marker: str) -> bool:
        return fold(with_name) == marker.lower() or exists(f"{folder}/{marker}")

    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def locate(path: str, root: str) -> GitPath | None:
    """Return the git folder above the path, if any. `root` is the mounted folder."""
    parts = path.split("/")
    names = fold(path).split("/")
    top = root.rstrip("/").count("/")
    start = 0
    for at in range(1, len(parts) - 1):
        is_named = names[at] == ".git" or (at > top and names[at].endswith(".git"))
        if (is_named and not start) or (at >= top and is_git_folder("/".join(parts[: at + 1]))):
            start = at + 1
    if not start:
        return None
    end = start
    while end < len(parts) - 1 and (names[end] not in _OWN_FOLDERS or names[end - 1] in _NESTS):
        end += 1
    return GitPath("/".join(parts[:end]), "/".join(names[end:]))


def is_top(folder: str, root: str) -> bool:
    """Tell whether the folder is judged as a whole git folder, whatever it holds just now."""
    return locate(f"{folder}/HEAD", root) == (folder, "head") and fold(os.path.basename(folder)) not in _NESTS


def would_make_repository(path: str, root: str) -> bool:
    """Tell whether an entry at the path would turn a folder of unjudged files into a repository."""
    folder, name = os.path.split(path)
    if fold(name) not in map(str.lower, _MARKERS) or is_top(folder, root):
        return False
    return is_git_folder(folder, name) or (name == "HEAD" and not locate(path, root))
