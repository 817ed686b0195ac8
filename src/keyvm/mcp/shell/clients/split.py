"""Divides the flags of `keyvm init` between the project's files, which a team shares, and the user's own."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keyvm.mcp.shell.clients.merge import add_flags
from keyvm.mcp.shell.consent import PUBLIC_TEMPLATES, absolute
from keyvm.mcp.shell.flags import Flags, format_mount, is_at_own_path, is_local_image, parse_mount
from keyvm.mcp.shell.personal import default_name


def with_flags(shared: Flags | None, own: Flags, given: Flags, project: Path) -> tuple[Flags, Flags]:
    """Add the given flags, and return the shared and the user's own. `shared` is None for a first run."""
    has_project = bool(shared) or not given.mount
    shared = _portable(shared or Flags(mount=["."]), project)
    in_project = [text for text in shared.mount if _folder(text) == project]
    mounts = add_flags(Flags(mount=own.mount or (in_project if has_project else ())), given).mount
    # A path is relative to the first mount.
    placed = absolute(replace(given, mount=mounts), project)
    given = replace(placed, mount=given.mount)
    rules = Flags(hide=given.hide, private=given.private)
    inside = Flags(hide=_relative(rules.hide, project), private=_relative(rules.private, project))
    is_public = not is_local_image(given.image) and given.template in (None, *PUBLIC_TEMPLATES)
    for_the_team = replace(
        inside,
        auto_private=True,
        image=given.image if is_public else None,
        template=given.template if is_public else None,
        cpus=given.cpus,
        memory=given.memory,
        disk=given.disk,
        network=given.network,
        allow=given.allow,
    )
    # What keeps the sandbox out is stored for the user too, so that no pull can lift it.
    for_the_user = replace(
        given.without(replace(for_the_team, hide=(), network=None, allow=())),
        mount=(),
        private=[path for path in rules.private if not _relative([path], project)],
    )
    if given.network or given.allow:
        for_the_user = replace(for_the_user, network=given.network or own.network or shared.network)
        own = own if own.network or own.allow else replace(own, allow=shared.allow)
    own = add_flags(own, for_the_user)
    own = replace(
        own,
        mount=() if list(mounts) == [format_mount(parse_mount(text)) for text in in_project] else mounts,
        share=[path for path in own.share if path not in rules.private],
        image=None if for_the_team.image or for_the_team.template else own.image,
        template=None if for_the_team.image or for_the_team.template else own.template,
    )
    lifted = _relative(given.share, project)
    named = {_folder(text) for text in own.mount}
    kept = [text for text in shared.mount if not os.path.isabs(text) or _folder(text) not in named]
    shared = add_flags(replace(shared.without(Flags(hide=lifted, private=lifted)), mount=()), for_the_team)
    return replace(shared, mount=kept), own


def _folder(mount: str) -> Path:
    return Path(parse_mount(mount).host_path).resolve()


def _relative(paths: Sequence[str], project: Path) -> list[str]:
    """Return those of the absolute paths that are in the project, as every clone of it can read them."""
    return [Path(one).relative_to(project).as_posix() for one in paths if Path(one).is_relative_to(project)]


def _portable(flags: Flags, project: Path) -> Flags:
    """Replace the project's own path and the name that comes from it."""

    def portable(text: str) -> str:
        if _folder(text) != project:
            return text
        mount = parse_mount(text)
        return "." + ("" if is_at_own_path(mount) else f":{mount.guest_path}") + ":ro" * mount.read_only

    name = None if flags.sandbox == default_name(project) else flags.sandbox
    return replace(flags, sandbox=name, mount=list(map(portable, flags.mount)))
