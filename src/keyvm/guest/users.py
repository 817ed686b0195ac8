"""Accounts, read from the user's own /etc without loading its name-service libraries."""

import functools
import os
from typing import NamedTuple


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def _rows(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            rows = [line.rstrip("\n").split(":") for line in file]
    except OSError:
        return []
    return [row for row in rows if len(row) == columns and row[2].isdecimal()]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def find_user(name: str) -> User | None:
    """Find a user by name or uid, with an optional `:group` or `:gid`. Numbers need no account."""
    return _find_user(name, (_stamp("/etc/passwd"), _stamp("/etc/group")))


@functools.lru_cache(maxsize=16)
def _find_user(name: str, _changes_with_the_files: object) -> User | None:
    name, _, group = name.partition(":")
    groups = _rows("/etc/group", 4)
    row = next((row for row in _rows("/etc/passwd", 7) if name in (row[0], row[2])), None)
    if row and row[3].isdecimal():
        member_of = tuple(int(entry[2]) for entry in groups if row[0] in entry[3].split(","))
        user = User(row[0], int(row[2]), int(row[3]), member_of, row[5])
    elif name.isdecimal():
        user = User(name, int(name), int(name), (), "/")
    else:
        return None
    if not group:
        return user
    gid = next((entry[2] for entry in groups if entry[0] == group), group)
    return user._replace(gid=int(gid)) if gid.isdecimal() else None


def names_by_id() -> tuple[dict[int, str], dict[int, str]]:
    """Return the names of the users, and those of the groups."""
    return _names_by_id((_stamp("/etc/passwd"), _stamp("/etc/group")))


@functools.lru_cache(maxsize=1)
def _names_by_id(_changes_with_the_files: object) -> tuple[dict[int, str], dict[int, str]]:
    users, groups = (
        {int(row[2]): row[0] for row in reversed(rows)}
        for rows in (_rows("/etc/passwd", 7), _rows("/etc/group", 4))
    )
    return users, groups
