"""What turns a container's files into a machine's, and its configuration into defaults for commands."""

import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keyvm.runtimes.images.oci import refusals
from keyvm.runtimes.images.oci.documents import Process
from keyvm.runtimes.images.oci.flatten import MAX_ID, Flattener
from keyvm.runtimes.images.oci.limits import MAX_ENV_BYTES
from keyvm.runtimes.images.oci.tree import Attributes, File, Folder, Tree, split

KEEP_PATH = "/etc/profile.d/00-keyvm-path.sh"
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOUNT_POINTS = (b"dev", b"proc", b"sys", b"run")
_ACCOUNTS_BYTES = 16 << 20


def adapt(files: Flattener, process: Process) -> dict[str, Any]:
    """Change a container's files into a machine's, and return the base's defaults."""
    tree = files.tree
    env = parse_env(process.env)
    _lead_to_bash(tree, env)
    passwd, group = (files.read_file(path, _ACCOUNTS_BYTES) for path in (b"/etc/passwd", b"/etc/group"))
    user, uid, gid = resolve_user(process.user, passwd, group)
    make_mount_points(tree)
    if tree.find([b"etc", b"profile"]):
        files.add_file(KEEP_PATH.encode(), keep_path_script().encode())
    cwd = split(process.cwd.encode())
    if not (found := tree.find(cwd)):
        tree.make_folders(cwd).attributes = Attributes(uid=uid, gid=gid)
    elif isinstance(found, File):
        raise refusals.damaged(f"its WORKDIR, {refusals.show(process.cwd.encode())}, is not a folder")
    return {"user": user, "cwd": "/" + b"/".join(cwd).decode(), "env": env, "owner": [uid, gid]}


def parse_env(entries: Sequence[str]) -> dict[str, str]:
    if sum(len(entry.encode()) for entry in entries) > MAX_ENV_BYTES:
        raise refusals.too_large(f"more than {MAX_ENV_BYTES:,} bytes of ENV")
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def keep_path_script() -> str:
    return Path(__file__).with_name("keep-path.sh").read_text()


def make_mount_points(tree: Tree) -> None:
    for name in _MOUNT_POINTS:
        if not isinstance(tree.root.get(name), Folder):
            tree.put([name], Folder())
    tree.make_folders([b"etc"])
    if not tree.find([b"tmp"]):
        tree.make_folders([b"tmp"]).attributes = Attributes(0o1777)


def _has_bash(tree: Tree, folder: str) -> bool:
    file = tree.find(split(f"{folder}/bash".encode())) if folder.startswith("/") else None
    return isinstance(file, File) and file.kind == tarfile.REGTYPE and bool(file.attributes.mode & 0o111)


def _lead_to_bash(tree: Tree, env: dict[str, str]) -> None:
    on_path = env.get("PATH", _USUAL_PATH).split(":")
    folder = next((one for one in (*on_path, *_USUAL_PATH.split(":")) if _has_bash(tree, one)), None)
    if not folder:
        raise refusals.no_bash()
    if folder not in on_path:
        env["PATH"] = ":".join([*filter(None, on_path), folder])
    if not _has_bash(tree, "/bin"):
        env.setdefault("SHELL", f"{folder}/bash")


def _rows(content: bytes, columns: int) -> list[list[str]]:
    lines = content.decode(errors="replace").split("\n")
    return [row for row in (line.split(":") for line in lines) if len(row) == columns and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) <= MAX_ID


def resolve_user(wanted: str, passwd: bytes, groups: bytes) -> tuple[str, int, int]:
    """Return the image's user, uid and gid. Refuse an unknown user, for whom the guest would use root."""
    name, _, group = wanted.partition(":")
    name = name or "0"
    accounts = (row for row in _rows(passwd, 7) if _is_id(row[3]))
    if account := next((row for row in accounts if name in (row[0], row[2])), None):
        uid = account[2]
        gid = account[3]
    else:
        # Docker gives the root group to a number that has no account.
        name = uid = "0" if name == "root" else name
        gid = group = group or "0"
    if group:
        named = (row[2] for row in _rows(groups, 4) if row[0] == group)
        gid = next(named, "0" if group == "root" else group)
    if not (_is_id(uid) and _is_id(gid)):
        raise refusals.unusable(
            "image_user_unknown",
            f"The image's USER, {refusals.show(wanted.encode())}, is not in its /etc/passwd and /etc/group.",
            "Add the account to the image, or give USER as numbers.",
        )
    return f"{name}:{gid}" if group else name, int(uid), int(gid)
