"""Running a program of the host to its end, and turning its failure into an error."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping, Sequence

from keyvm.common.errors import KeyvmError

# Where AppArmor restricts user namespaces, `keyvm setup` puts a copy of bubblewrap here, with a profile.
OWN_BUBBLEWRAP = "/usr/local/libexec/keyvm/bwrap"


def bubblewrap() -> str:
    return OWN_BUBBLEWRAP if os.path.exists(OWN_BUBBLEWRAP) else "bwrap"


async def run_program(
    command: Sequence[str],
    *,
    name: str,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], object] = lambda _: None,
) -> None:
    """Run a program to its end. If the call is cancelled, interrupt it and wait while it cleans up."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=env,
        start_new_session=True,
        limit=1 << 20,
    )
    assert process.stdout
    lines: list[str] = []
    try:
        async for line in process.stdout:
            lines = [*lines[-14:], line.decode(errors="replace").rstrip()]
            on_line(lines[-1])
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        await process.communicate()
        raise
    if await process.wait():
        raise KeyvmError(
            "dependency_unavailable",
            f"{name} failed:\n" + "\n".join(lines),
            reason="tool_failed",
            hint="Run `keyvm doctor`, then try again.",
        )
