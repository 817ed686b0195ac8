"""The files of a rebase, cherry-pick or `git am` that is under way, which the host's git would continue."""

import re

from keyvm.runtimes.sharing.git import config
from keyvm.runtimes.sharing.refusals import BadContentError

# For any other name, git runs the program `git-merge-NAME`.
_STRATEGIES = ("", "ort", "recursive", "resolve", "octopus", "ours", "subtree")
# The folder exists in every guest, and on no host.
_ONLY_IN_A_GUEST = b"test -d /run/keyvm/shares || exit 1; "
_EXEC = re.compile(
    rb"^([ \t\r]*(?:exec|x)[ \t\r]+)(?![ \t\r]|%s)" % re.escape(_ONLY_IN_A_GUEST), re.MULTILINE
)
_APPLY_OPTIONS = re.compile(
    rb"(\s*'(-[Cp]\d+|--(reject|ignore-space-change|ignore-whitespace)"
    rb"|--(whitespace|directory|exclude|include)=[^'\n]*)')*\s*"
)


def confine_commands(todo: bytes) -> bytes:
    """Make each `exec` line of a rebase end before its command, unless it is run in a guest."""
    return _EXEC.sub(rb"\1" + _ONLY_IN_A_GUEST, todo)


def check_strategy(name: str) -> None:
    if name.removesuffix("\n") not in _STRATEGIES:
        raise BadContentError(f"names the merge strategy {name.strip()!r}, which is not one of git's own")


def check_options(content: bytes) -> None:
    for setting in config.parse(content):
        if setting.key == "strategy":
            check_strategy(setting.value or "")


def check_apply_options(content: bytes) -> None:
    if not _APPLY_OPTIONS.fullmatch(content):
        raise BadContentError("has an option that `git am` does not pass to `git apply`")
