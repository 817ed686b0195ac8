"""Pointing the SDK at one home, and turning its failures into ours."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import microsandbox
from microsandbox import Sandbox, SandboxHandle, SandboxNotFoundError, Snapshot

from keyvm.runtimes.contract import MachineError

AGENT = "/.keyvm/agent"
_PROBES = 4
_SNAPSHOT_ATTEMPTS = 3
_COMPACTING_SECONDS = 900
_LATE = "local deadline expired"
_log = logging.getLogger(__name__)


def use_home(folder: Path) -> Path:
    """Make the folder the SDK's home for this whole process, and return a short path to it."""
    folder.mkdir(parents=True, exist_ok=True)
    short = folder
    if sys.platform != "win32":
        # The SDK's sockets are in that folder, and a socket's address has about a hundred bytes.
        links = Path(f"/tmp/keyvm-{os.getuid()}")
        links.mkdir(mode=0o700, exist_ok=True)
        if links.lstat().st_uid != os.getuid() or links.lstat().st_mode & 0o077:
            raise MachineError(f"{links} must be a folder that is this user's alone.")
        short = links / hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
        with contextlib.suppress(FileExistsError):
            short.symlink_to(folder)
    os.environ["MSB_HOME"] = str(short)
    # The SDK's own settings could otherwise send workspaces to its makers' cloud.
    microsandbox.set_default_backend(microsandbox.BackendKind.LOCAL)
    return short


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except (microsandbox.MicrosandboxError, RuntimeError, ValueError) as error:
        raise MachineError(f"microsandbox: {error}") from error


async def started(name: str, start: Callable[[], Awaitable[Sandbox]]) -> Sandbox:
    """Start a sandbox with retries, since the SDK takes a late reply to its feature probe for a no."""
    for _ in range(_PROBES - 1):
        try:
            return await start()
        except microsandbox.MicrosandboxError as error:
            if "selected msb runtime does not support" not in str(error):
                raise
        await destroy(name)
    return await start()


async def repeated_if_late(snapshot: Callable[[], Awaitable[Snapshot]]) -> Snapshot:
    """Take a snapshot, with retries. The SDK's wait is fixed, and a second attempt is much quicker."""
    for _ in range(_SNAPSHOT_ATTEMPTS - 1):
        try:
            return await snapshot()
        except microsandbox.MicrosandboxError as error:
            if _LATE not in str(error):
                raise
            _log.warning("a snapshot was late")
    return await snapshot()


async def compact(sandbox: Sandbox) -> None:
    """Merge the disk's layers. If that outlasts the SDK's wait, wait by dry runs, which answer after it."""
    async with asyncio.timeout(_COMPACTING_SECONDS):
        for attempt in itertools.count():
            try:
                await sandbox.compact(dry_run=attempt > 0)
                return
            except microsandbox.MicrosandboxError as error:
                if _LATE not in str(error):
                    raise


async def prepare_to_exec(sandbox: Sandbox) -> None:
    """Make /etc/passwd if the image lacks it or a guest deleted it. The SDK starts no program without it."""
    if not await sandbox.fs.exists("/etc/passwd"):
        await sandbox.fs.write("/etc/passwd", b"root:x:0:0::/root:/bin/bash\n")


async def run_agents_python(sandbox: Sandbox, *arguments: str) -> None:
    python = ["--library-path", f"{AGENT}/lib", f"{AGENT}/usr/bin/agent", "-I", "-S", "-X", "utf8"]
    with failures_explained():
        await prepare_to_exec(sandbox)
        result = await sandbox.exec(f"{AGENT}/loader", [*python, *arguments], user="0", cwd="/")
    if not result.success:
        raise MachineError(f"The agent did not start: {result.stderr_text[-2000:]}")


async def find(name: str) -> SandboxHandle | None:
    with failures_explained(), contextlib.suppress(SandboxNotFoundError):
        return await Sandbox.get(name)
    return None


async def destroy(name: str) -> None:
    """Delete a sandbox and its disk, if it exists."""
    if handle := await find(name):
        # Another caller may be destroying it too.
        with failures_explained(), contextlib.suppress(SandboxNotFoundError):
            await handle.destroy(force=True)
