"""Translates between host and guest paths. Nothing here looks at a disk or at the platform."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath, PurePosixPath, PureWindowsPath

from keyvm.mcp.shell.heredocs import blank_heredocs
from keyvm.models.mounts import Mount

_WINDOWS_FORM = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_CONTEXT = 64
# What comes before a slash that is in the middle of a path, such as ./a, ${HOME}/a or "$HOME"/a.
_INSIDE_A_PATH = re.compile(r"""([\w\u0300-\u036f.~/\\*})\]+@%-]|(\$\w+|[})])")\Z""")
# These end in such a character, yet a path starts after them: a colour, a URL, -I/a and ${A:-/a}.
_BEFORE_A_PATH = re.compile(r"(\x1b\[[0-9;]*[A-Za-z]|file://|(^|[\s'\"])-[A-Za-z]|:-)\Z")
# A full stop ends a sentence unless more of a name follows.
_NAME_ENDS = r"(?![\w\u0300-\u036f+@%~#-]|\.+[\w/-]|\\ \w)"
_SEPARATORS = r"(?:/|\\(?!\n| \w))+"
_WINDOWS_NAME = r"""[^\s\\/"'`;&|<>():]"""
_WINDOWS_REST = re.compile(rf"(?:{_SEPARATORS}{_WINDOWS_NAME}*)*")
_QUOTED_WINDOWS_REST = re.compile(rf"(?:[\\/]+(?:{_WINDOWS_NAME}|[ ()&](?![A-Za-z]:))*)*")
_GUEST_REST = re.compile(r"""(?:/[^\s/"'<>|:*?]*)*""")
_QUOTING = re.compile(r"""\\.|'[^']*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)


def is_windows_form(path: str) -> bool:
    return bool(_WINDOWS_FORM.match(path))


def host_path(path: str) -> PurePath:
    """Parse a host path. Windows paths then compare without regard to letter case or the kind of slash."""
    return PureWindowsPath(path) if is_windows_form(path) else PurePosixPath(path)


def locate(path: str, mounts: Sequence[Mount]) -> tuple[int, str] | None:
    """Return the index of the mount that holds a path, and the path inside that mount.

    The path may be the host's, the guest's, or relative to the first mount.
    """
    given = host_path(path)
    if not given.is_absolute():
        rest = type(host_path(mounts[0].host_path))(path)
        found = [] if rest.anchor else [(0, rest)]
    else:
        found = _below(given, [host_path(mount.host_path) for mount in mounts])
        found = found or _below(given, [PurePosixPath(mount.guest_path) for mount in mounts])
    if not found:
        return None
    index, rest = min(found, key=lambda one: len(one[1].parts))
    return (index, rest.as_posix()) if rest.parts and ".." not in rest.parts else None


def _below(path: PurePath, roots: Sequence[PurePath]) -> list[tuple[int, PurePath]]:
    return [
        (index, path.relative_to(root))
        for index, root in enumerate(roots)
        if type(root) is type(path) and path.is_relative_to(root)
    ]


class PathMap:
    """Rewrites paths in text, by whole components. Of nested folders, the deepest counts.

    A folder that is mounted at its own path changes nothing.
    """

    def __init__(self, mounts: Sequence[Mount]) -> None:
        pairs = [(host_path(mount.host_path), PurePosixPath(mount.guest_path)) for mount in mounts]
        # Were the host's root translated, no command could name one of the guest's own files.
        self._inward = sorted(
            (pair for pair in pairs if pair[0] != PurePosixPath("/")), key=lambda pair: -len(pair[0].parts)
        )
        # The host has nothing at a private folder's path, so that stays as it is.
        private = [PurePosixPath(mount.guest_path, name) for mount in mounts for name in mount.private]
        self._outward = sorted(
            [*((path, path) for path in private), *pairs], key=lambda pair: -len(pair[1].parts)
        )
        self._host_roots = _any_of([_host_pattern(host) for host, _ in self._inward])
        self._guest_roots = _any_of([re.escape(str(guest)) for _, guest in self._outward])

    def to_guest(self, command: str) -> str:
        """Replace a command's host paths with guest paths, quoted as needed. Heredocs stay as they are."""
        pieces = []
        done = 0
        code = blank_heredocs(command)
        quoted = (match for match in _QUOTING.finditer(code) if match[0][0] != "\\")
        quote = next(quoted, None)
        for match in self._host_roots.finditer(code):
            if match.start() < done or not _starts_a_path(match):
                continue
            while quote and quote.end() <= match.start():
                quote = next(quoted, None)
            mark = quote[0][0] if quote and quote.start() < match.start() else ""
            host, guest = self._inward[_alternative(match)]
            rest = ""
            if isinstance(host, PureWindowsPath):
                rest = _match_at(_QUOTED_WINDOWS_REST if mark else _WINDOWS_REST, code, match.end())
            root = match[0] if host == guest else _quote(str(guest), mark)
            pieces += [command[done : match.start()], root, re.sub(r"[\\/]+", "/", rest)]
            done = match.end() + len(rest)
        return "".join(pieces) + command[done:]

    def to_host(self, output: str) -> str:
        pieces = []
        done = 0
        for match in self._guest_roots.finditer(output):
            if match.start() < done or not _starts_a_path(match):
                continue
            host, _ = self._outward[_alternative(match)]
            root = str(host)
            rest = _match_at(_GUEST_REST, output, match.end())
            separator = "\\" if isinstance(host, PureWindowsPath) else "/"
            root = root.removesuffix(separator) if rest else root
            pieces += [output[done : match.start()], root, rest.replace("/", separator)]
            done = match.end() + len(rest)
        return "".join(pieces) + output[done:]


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("(?:" + ("|".join(f"({one})" for one in patterns) or "(?!)") + ")" + _NAME_ENDS)


def _alternative(match: re.Match[str]) -> int:
    assert match.lastindex
    return match.lastindex - 1


def _match_at(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""


def _host_pattern(root: PurePath) -> str:
    if not isinstance(root, PureWindowsPath):
        return "".join(f"/{_name_pattern(name)}" for name in root.parts[1:])
    if root.drive.endswith(":"):
        # Git Bash writes C:\a as /c/a.
        drive = f"(?:{root.drive}|/{root.drive[0]})"
    else:
        drive = r"[\\/]{2,4}" + r"[\\/]+".join(map(_name_pattern, root.drive[2:].split("\\")))
    names = "".join(rf"[\\/]+{_name_pattern(name)}" for name in root.parts[1:])
    return f"(?i:{drive}{names})" if names else rf"(?i:{drive})(?=[\\/])"


def _name_pattern(name: str) -> str:
    """Return a pattern for a name. In a command, a space or bracket may have a backslash before it."""
    return "".join(one if one.isalnum() else rf"\\?{re.escape(one)}" for one in name)


def _starts_a_path(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - _CONTEXT) : match.start()]
    return bool(_BEFORE_A_PATH.search(before)) or not _INSIDE_A_PATH.search(before)


def _quote(path: str, open_mark: str) -> str:
    if open_mark == "'":
        return path.replace("'", "'\\''")
    if open_mark == '"':
        return re.sub(r'[$`"\\]', r"\\\g<0>", path)
    return shlex.quote(path)
