"""Compares the flags with a sandbox that exists."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.flags import Wanted, format_mount, is_at_own_path
from keyvm.mcp.shell.paths import host_path, locate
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
    """Refuse the flags that would need another disk."""
    found = [
        f"\n- {flag}: it has {has}, and the flags ask for {asked}."
        for flag, has, asked in _conflicts(wanted, view)
    ]
    if found:
        raise KeyvmError(
            "conflict",
            f"The sandbox {wanted.name!r} cannot take on these flags, and was left as it is:{''.join(found)}",
            reason="sandbox_mismatch",
            hint="Change the flags to match, or choose another --sandbox name for a second sandbox.",
        )


def _conflicts(wanted: Wanted, view: WorkspaceView) -> Iterator[tuple[str, str, str]]:
    base = view.image or f"the template {view.template.slug}"
    if wanted.image and wanted.image != view.image:
        yield "--image", base, wanted.image
    slug, _, version = (wanted.template or "").partition("@")
    has_slug = view.template.slug == {"default": "python-node-browser"}.get(slug, slug)
    if slug and not (has_slug and version in ("", str(view.template.version))):
        yield "--template", base, str(wanted.template)
    if wanted.caps.disk_gib and wanted.caps.disk_gib < view.caps.disk_gib:
        yield "--disk", f"{view.caps.disk_gib} GiB, which cannot shrink", f"{wanted.caps.disk_gib} GiB"
    has, asked = ({host_path(one.host_path) for one in mounts} for mounts in (view.mounts, wanted.mounts))
    # Two projects that chose the same name must not take the sandbox from each other.
    if has and asked and not has & asked:
        yield "--mount", f"only other folders ({_mounts(view.mounts)})", _mounts(wanted.mounts)


def changes(wanted: Wanted, view: WorkspaceView) -> Iterator[str]:
    """Say what the flags change in the sandbox, apart from its hidden and private paths."""
    for what, has, asked, unit in (
        ("CPUs", view.caps.cpu_millis // 1000, (wanted.caps.cpu_millis or 0) // 1000, ""),
        ("memory", view.caps.memory_mib, wanted.caps.memory_mib, " MiB"),
        ("disk", view.caps.disk_gib, wanted.caps.disk_gib, " GiB"),
    ):
        if asked and asked != has:
            yield f"{what} from {has}{unit} to {asked}{unit}"
    if wanted.egress and wanted.egress != (view.egress or EgressPolicy()):
        yield f"network from {describe_egress(view.egress)} to {describe_egress(wanted.egress)}"
    if wanted.mounts and folders_of(wanted.mounts) != folders_of(view.mounts):
        yield f"mounts from {_mounts(view.mounts)} to {_mounts(wanted.mounts)}"
    if wanted.mounts and view.mounts and wanted.mounts[0].protect != all(one.protect for one in view.mounts):
        yield f"configuration files to {'read-only' if wanted.mounts[0].protect else 'writable'}"


def updated_mounts(wanted: Wanted, present: Sequence[Mount]) -> list[Mount]:
    """Return the flags' mounts, with what the sandbox hides and keeps private. Only --share removes those."""
    mounts = wanted.mounts
    if not mounts:
        return list(present)

    def paths(number: int, kind: str) -> list[str]:
        had = (str(host_path(one.host_path) / path) for one in present for path in getattr(one, kind))
        kept = [place[1] for path in had if (place := locate(path, [mounts[number]]))]
        both = dict.fromkeys([*kept, *getattr(mounts[number], kind)])
        return [path for path in both if f"{mounts[number].guest_path}/{path}" not in wanted.shared_paths]

    def private(number: int) -> list[str]:
        """A read-only mount has no way to make the folders that the host lacks."""
        mount = mounts[number]
        found = paths(number, "private")[:MAX_PATHS]
        return [one for one in found if not mount.read_only or os.path.isdir(f"{mount.host_path}/{one}")]

    return [
        mount.model_copy(update={"hide": paths(number, "hide"), "private": private(number)})
        for number, mount in enumerate(mounts)
    ]


def folders_of(mounts: Sequence[Mount]) -> set[object]:
    return {(host_path(mount.host_path), mount.guest_path, mount.read_only) for mount in mounts}


def _mounts(mounts: Sequence[Mount]) -> str:
    return ", ".join(map(format_mount, mounts)) or "none"


def guest_paths(mounts: Sequence[Mount], kind: str) -> list[str]:
    return sorted(f"{mount.guest_path}/{name}" for mount in mounts for name in getattr(mount, kind))


def describe_egress(policy: EgressPolicy | None) -> str:
    policy = policy or EgressPolicy()
    return policy.mode + (f" ({', '.join(policy.allow)})" if policy.allow else "")
