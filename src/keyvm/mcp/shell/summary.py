"""A sandbox's settings in words, for people and the log."""

from collections.abc import Sequence

from keyvm.mcp.shell.differences import describe_egress, guest_paths
from keyvm.mcp.shell.flags import format_mount
from keyvm.models.mounts import Mount
from keyvm.models.workspaces import WorkspaceView


def summarize(view: WorkspaceView) -> dict[str, str]:
    caps = view.caps
    return {
        "sandbox": view.workspace_key,
        "state": view.observed_state,
        "runtime": f"{view.runtime} ({view.isolation})".replace("_", " "),
        "image": view.image or view.template.slug,
        "machine": f"{caps.cpu_millis // 1000} CPUs, {caps.memory_mib} MiB memory, {caps.disk_gib} GiB disk",
        **summarize_mounts(view.mounts),
        "network": describe_egress(view.egress),
    }


def summarize_mounts(mounts: Sequence[Mount]) -> dict[str, str]:
    unprotected = [mount.guest_path for mount in mounts if not mount.protect and not mount.read_only]
    lists = {
        "mounts": [format_mount(mount) for mount in mounts],
        "hidden": guest_paths(mounts, "hide"),
        "private": guest_paths(mounts, "private"),
        "config writes": unprotected,
    }
    return {name: ", ".join(items) for name, items in lists.items() if items}
