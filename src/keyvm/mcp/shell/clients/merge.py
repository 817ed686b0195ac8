"""Adds the flags of a later `keyvm init` to those that an earlier one wrote."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from keyvm.mcp.shell.flags import Flags, format_mount, parse_mount
from keyvm.mcp.shell.paths import host_path, locate
from keyvm.models.mounts import Mount


def add_flags(earlier: Flags, given: Flags) -> Flags:
    """Merge flags. Lists grow and single values are replaced, so only a given flag loosens anything."""
    single: dict[str, Any] = {
        one.name: getattr(given, one.name)
        for one in fields(Flags)
        if isinstance(getattr(given, one.name), str | int) and getattr(given, one.name) is not False
    }
    if given.image or given.template:
        single |= {"image": given.image, "template": given.template}
    mounts = _add_mounts(earlier.mount, given.mount)

    def place(path: str) -> object:
        return (mounts and locate(path, mounts)) or path

    def without(paths: Sequence[str], others: Sequence[str]) -> list[str]:
        dropped = set(map(place, others))
        return [path for path in paths if place(path) not in dropped]

    def joined(old: Sequence[str], new: Sequence[str]) -> list[str]:
        return [*old, *without(list(dict.fromkeys(new)), old)]

    has_no_hosts = (given.network or "").lower() in ("none", "internet")
    return replace(
        earlier,
        **single,
        secret=list(dict.fromkeys([*earlier.secret, *given.secret])),
        mount=[format_mount(mount) for mount in mounts],
        hide=joined(without(earlier.hide, given.share), given.hide),
        private=joined(without(earlier.private, given.share), given.private),
        share=joined(without(earlier.share, [*given.hide, *given.private]), given.share),
        allow=given.allow if has_no_hosts else list(dict.fromkeys([*earlier.allow, *given.allow])),
    )


def _add_mounts(earlier: Sequence[str], given: Sequence[str]) -> list[Mount]:
    """Merge mounts. A folder that is named again keeps its place, and stays read-only without `:rw`."""
    mounts = [parse_mount(text) for text in earlier]
    replaceable = {host_path(mount.host_path): at for at, mount in enumerate(mounts)}
    for text in given:
        mount = parse_mount(text)
        if (at := replaceable.pop(host_path(mount.host_path), None)) is None:
            mounts.append(mount)
        else:
            stays_read_only = mounts[at].read_only and not re.search(r":rw\Z", text, re.IGNORECASE)
            mounts[at] = mount.model_copy(update={"read_only": mount.read_only or stays_read_only})
    return mounts
