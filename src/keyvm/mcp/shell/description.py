"""What the `shell` tool's description says about this particular sandbox."""

import posixpath
from collections.abc import Sequence

from keyvm.mcp.shell.differences import guest_paths
from keyvm.mcp.shell.flags import is_at_own_path
from keyvm.models.mounts import Mount

# Claude Code cuts a description at 2 KB.
_FOLDERS_BYTES = 750
_APT = "Get more with sudo apt-get install, which needs no update first."
_DEVELOPMENT = "python, pip, uv, node, npm, gcc, make, git, gh, ssh, curl, rg, jq, ss and lsof"
_SOFTWARE = {
    "minimal": f"It is a bare Debian with git, curl and python3. {_APT}",
    "python-node": f"It is Debian with {_DEVELOPMENT}. {_APT}",
    "python-node-browser": f"It is Debian with {_DEVELOPMENT}. {_APT} So too chromium, if missing.",
}


def describe_software(template: str | None, image: str | None) -> str:
    if image:
        return f"It runs the image {image[:100]}."
    slug = "python-node-browser" if template == "default" else template or ""
    return _SOFTWARE.get(slug, f"It runs the user's template {slug}.")


def describe_folders(mounts: Sequence[Mount]) -> str:
    if not mounts:
        return ""
    facts = [
        f"The host's {mount.host_path} is at {'the same path' if is_at_own_path(mount) else mount.guest_path}"
        f"{', read-only' * mount.read_only}."
        for mount in mounts
    ]
    facts.insert(1, "Commands start there.")
    if names := sorted({posixpath.basename(path) for path in guest_paths(mounts, "private")}):
        facts.append(f"The sandbox has its own {', '.join(names)}, which your file tools do not see.")
    while len(" ".join(facts).encode()) > _FOLDERS_BYTES:
        facts.pop()
    facts.append("Only mounted folders are shared.")
    if not all(map(is_at_own_path, mounts)):
        facts.append("Their host paths work in commands, but not in heredocs, and output shows host paths.")
    return f"{' '.join(facts)} To read and edit files, prefer your file tools, with host paths."
