"""Preparing an OCI image from inside a sandbox, as `images/oci/adapt.py` does on a Linux host."""

import asyncio
import io
import json
import posixpath
import tarfile
from pathlib import Path
from typing import Any

from microsandbox import Image, MicrosandboxError, Sandbox

from keyvm.runtimes.images.archives import add_documents
from keyvm.runtimes.images.oci import adapt, refusals
from keyvm.runtimes.microsandbox import sdk

_FINISH_DISK = """
import os, sys
cwd, uid, gid, script, text = sys.argv[1:]
if not os.path.exists(cwd):
    os.makedirs(cwd)
    os.chown(cwd, int(uid), int(gid))
if os.path.exists("/etc/profile"):
    os.makedirs(os.path.dirname(script), exist_ok=True)
    with open(script, "w") as file:
        file.write(text)
"""


async def read_defaults(sandbox: Sandbox, reference: str) -> dict[str, Any]:
    config = (await Image.inspect(reference)).config
    passwd, group = [
        await sandbox.fs.read(path) if await sandbox.fs.exists(path) else b""
        for path in ("/etc/passwd", "/etc/group")
    ]
    user, uid, gid = adapt.resolve_user((config and config.user) or "", passwd, group)
    await sdk.prepare_to_exec(sandbox)
    try:
        await sandbox.exec("bash", ["--version"], user="0")
    except MicrosandboxError:
        raise refusals.no_bash() from None
    return {
        "user": user,
        "cwd": posixpath.normpath(posixpath.join("/", (config and config.working_dir) or "")),
        "env": adapt.parse_env(config.env if config else ()),
        "owner": [uid, gid],
    }


async def finish_disk(sandbox: Sandbox, defaults: dict[str, Any]) -> None:
    arguments = [defaults["cwd"], *map(str, defaults["owner"]), adapt.KEEP_PATH, adapt.keep_path_script()]
    await sdk.run_agents_python(sandbox, "-c", _FINISH_DISK, *arguments)


async def save_without_settings(reference: str, scratch: Path, target: Path) -> None:
    """Save only the image's layers. A guest may delete its WORKDIR, which the SDK needs for a restore."""
    saved = scratch / "saved.tar"
    await Image.save(reference, output_path=str(saved))
    await asyncio.to_thread(_copy_without_settings, saved, target)


def _copy_without_settings(source: Path, target: Path) -> None:
    with tarfile.open(source) as original, tarfile.open(target, "w") as copy:

        def read(name: str) -> Any:
            return json.load(original.extractfile(name) or io.BytesIO())

        (manifest,) = read("manifest.json")
        for name in dict.fromkeys(manifest["Layers"]):
            copy.addfile(original.getmember(name), original.extractfile(name))
        add_documents(copy, read(manifest["Config"])["rootfs"]["diff_ids"], manifest["Layers"])
