"""Compares the flags with a sandbox that exists."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.flags import Wanted, format_mount, is_at_own_path
from keyvm.mcp.shell.paths import host_path
from keyvm.models.egress import EgressPolicy
from keyvm.models.mounts import MAX_PATHS, Mount
from keyvm.models.workspaces import WorkspaceView


def placed_as_in(wanted: Wanted, view: WorkspaceView) -> Wanted:
    """Move each mount that names no guest path to wherever the sandbox already has that folder."""
    # A folder that is mounted twice counts as being at its own path, if either mount is.
    places = {host_path(one.host_path): one.guest_path for one in sorted(view.mounts, key=is_at_own_path)}
    moves = {
        mount.guest_path: places.get(host_path(mount.host_path), mount.guest_path)
        for mount in wanted.mounts
        if is_at_own_path(mount)
    }
    mounts = [
        mount.model_copy(update={"guest_path": moves.get(mount.guest_path, mount.guest_path)})
        for mount in wanted.mounts
    ]
    return replace(wanted, mounts=mounts)


def require_agreement(wanted: Wanted, view: WorkspaceView) -> None:
    found = [
        f"\n- {flag}: it has {has}, and the flags ask for {asked}."
        for flag, has, asked in _differences(wanted, view)
    ]
    if found:
        raise KeyvmError(
            "conflict",
            f"The sandbox {wanted.name!r} exists with other settings, and was left as it is:{''.join(found)}",
            reason="sandbox_mismatch",
            hint="Change the flags to match, or choose another --sandbox name. To start over, "
            f"run `keyvm ws rm {shlex.quote(wanted.name)}`, which keeps the host's folders.",
        )


def _differences(wanted: Wanted, view: WorkspaceView) -> Iterator[tuple[str, str, str]]:
    if wanted.image and wanted.image != view.image:
        yield "--image", view.image or f"the template {view.template.slug}", wanted.image
    for flag, has, asked, unit in (
        ("--cpus", view.caps.cpu_millis // 1000, (wanted.caps.cpu_millis or 0) // 1000, ""),
        ("--memory", view.caps.memory_mib, wanted.caps.memory_mib, " MiB"),
        ("--disk", view.caps.disk_gib, wanted.caps.disk_gib, " GiB"),
    ):
        if asked and asked != has:
            yield flag, f"{has}{unit}", f"{asked}{unit}"
    if not wanted.mounts:
        return
    if _folders(wanted.mounts) != _folders(view.mounts):
        has_mounts, asked_mounts = (map(format_mount, mounts) for mounts in (view.mounts, wanted.mounts))
        yield "--mount", _listed(list(has_mounts)), _listed(list(asked_mounts))
    # Whoever removes a flag expects that to take effect, but only --share may uncover a path.
    for kind in ("hide",) if wanted.auto_private else ("hide", "private"):
        has_paths = guest_paths(view.mounts, kind)
        asked_paths = guest_paths(wanted.mounts, kind)
        if set(has_paths) - {*asked_paths, *wanted.shared_paths}:
            yield f"--{kind}", _listed(has_paths), f"{_listed(asked_paths)}, with no --share for the rest"
    has_files, asked_files = (
        "read-only" if all(mount.protect for mount in mounts) else "writable"
        for mounts in (view.mounts, wanted.mounts)
    )
    if has_files != asked_files:
        yield "--allow-config-writes", f"{has_files} configuration files", f"{asked_files} ones"


def updated_mounts(wanted: Wanted, mounts: Sequence[Mount]) -> list[Mount]:
    """Return a sandbox's mounts, with the paths that the flags hide, make private and share."""
    asked = {mount.guest_path: mount for mount in wanted.mounts}

    def paths(mount: Mount, kind: str) -> list[str]:
        both = dict.fromkeys([*getattr(mount, kind), *getattr(asked.get(mount.guest_path, mount), kind)])
        return [path for path in both if f"{mount.guest_path}/{path}" not in wanted.shared_paths]

    return [
        mount.model_copy(
            update={"hide": paths(mount, "hide"), "private": paths(mount, "private")[:MAX_PATHS]}
        )
        for mount in mounts
    ]


def _folders(mounts: Sequence[Mount]) -> set[object]:
    return {(host_path(mount.host_path), mount.guest_path, mount.read_only) for mount in mounts}


def guest_paths(mounts: Sequence[Mount], kind: str) -> list[str]:
    return sorted(f"{mount.guest_path}/{name}" for mount in mounts for name in getattr(mount, kind))


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items) or "none"


def describe_egress(policy: EgressPolicy | None) -> str:
    policy = policy or EgressPolicy()
    return policy.mode + (f" ({', '.join(policy.allow)})" if policy.allow else "")
