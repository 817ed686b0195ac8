"""Bases: the files that a workspace starts with, and how its commands start."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SUITE = "trixie"
ARCHIVE = "root.tar"
# An image that is made of Debian's packages lists their versions in this file.
PACKAGE_VERSIONS = "packages.v1.json"
STACKED = "layers"
IMMUTABLE = "immutable"
TEMPLATE_DEFAULTS = {"user": "user", "cwd": "/home/user", "env": {}, "owner": [1000, 1000]}
_DEFAULTS_FILE = "defaults.v1.json"


@dataclass(frozen=True)
class Base:
    folder: Path
    # These are the user, cwd and env of commands, and that user's uid and gid as `owner`.
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Software:
    """This is what a built-in template has besides a bare Debian."""

    name: str
    # These include the packages of the templates below.
    apt: tuple[str, ...]
    has_uv: bool
    below: "Software | None"


@dataclass(frozen=True)
class Layers:
    # These tar files come from a guest, and each is named by its content.
    archives: tuple[Path, ...]
    # These folders of the result are also unpacked, as IMMUTABLE/0, IMMUTABLE/1 and so on.
    immutable_paths: tuple[str, ...]
    # With this, the first archive has every file, and not only changes.
    is_whole: bool = False
    # These replace the base's `user`, `cwd` or `env`.
    defaults: Mapping[str, Any] = field(default_factory=dict)


def read_base(folder: Path) -> Base:
    return Base(folder, json.loads((folder / _DEFAULTS_FILE).read_text()))


def write_defaults(folder: Path, defaults: dict[str, Any]) -> None:
    (folder / _DEFAULTS_FILE).write_text(json.dumps(defaults))


@functools.cache
def customizing_script() -> str:
    return Path(__file__).with_name("customize.sh").read_text()
