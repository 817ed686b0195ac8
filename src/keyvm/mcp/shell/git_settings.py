"""Gives the sandbox's git the user's name and ignored files, and the credentials that flags ask for."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keyvm.client import AsyncWorkspace
from keyvm.mcp.shell.host_git import ask_git
from keyvm.models.secrets import Secret

_MAX_FILE_BYTES = 100_000
_SECONDS = 60
# Git reads ~/.gitconfig and a repository's own settings later, so what is set there takes precedence.
_INSTALL = r"""
mkdir -p ~/.keyvm ~/.config/git || exit
printf %s "$SETTINGS" >~/.keyvm/gitconfig
printf %s "$IGNORED" >~/.keyvm/gitignore
[[ $(<~/.config/git/config) = *.keyvm/gitconfig* ]] ||
    printf '\n[include]\n\tpath = ~/.keyvm/gitconfig\n' >>~/.config/git/config
[ -z "$KNOWN_HOSTS" ] || { mkdir -pm 700 ~/.ssh; printf %s "$KNOWN_HOSTS" >~/.ssh/known_hosts2; }
"""


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError), open(os.path.expanduser(path), "rb") as file:
        return file.read(_MAX_FILE_BYTES).decode(errors="ignore").replace("\0", "")
    return ""


def _lines(folder: str, secrets: Sequence[Secret], has_ignored: bool) -> Iterator[str]:
    # Inode numbers and owners differ from the host's, so each git would hash every file after the other.
    yield "[core]\n\tcheckStat = minimal"
    for name in ("name", "email"):
        if value := ask_git(folder, "config", f"user.{name}"):
            text = value.removesuffix("\n").encode(errors="replace").decode()
            yield f"[user]\n\t{name} = {_quoted(text)}"
    if has_ignored:
        yield "[core]\n\texcludesFile = ~/.keyvm/gitignore"
    for secret in secrets:
        helper = f'!f() {{ echo username=x-access-token; echo "password=${secret.name}"; }}; f'
        for host in secret.allowed_hosts or ():
            yield f"[credential {_quoted(f'https://{host}')}]\n\thelper = {_quoted(helper)}"


def read_from_host(
    folder: str | None, secrets: Sequence[Secret], *, with_known_hosts: bool
) -> dict[str, str]:
    """Return the files' contents. The user's name can depend on the folder. This blocks."""
    folder = folder if folder and os.path.isdir(folder) else str(Path.home())
    named = ask_git(folder, "config", "--global", "--includes", "--type=path", "core.excludesFile")
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    ignored = _text_of(named.removesuffix("\n") if named else default)
    return {
        "SETTINGS": "".join(f"{line}\n" for line in _lines(folder, secrets, bool(ignored))),
        "IGNORED": ignored,
        "KNOWN_HOSTS": _text_of("~/.ssh/known_hosts") if with_known_hosts else "",
    }


async def install(workspace: AsyncWorkspace, contents: dict[str, str]) -> list[str]:
    """Write the files, and return the notices that came with that. An image may have no home to write to."""
    return (await workspace.commands.run(["bash", "-c", _INSTALL], env=contents, timeout=_SECONDS)).notices
