"""`keyvm demo`, which opens, suspends, wakes and forks a workspace through a real MCP client."""

import asyncio
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import mcp

from keyvm.cli.output import tell
from keyvm.client import AsyncClient, KeyvmError
from keyvm.client.environment import PREFIXES

# The count exists only in this shell's memory, so a restart would begin again at 1.
_COUNTER = "n=0; while :; do echo $((n += 1)); sleep 0.1; done"
_SERVER_SETTINGS = {
    "KEYVM_WAKE": "on",
    "KEYVM_MCP_TOOL_TIMEOUT_MS": "1800000",
    "KEYVM_MCP_LOG_LEVEL": "error",
}
_COUNT_SECONDS = 30


def _failed(message: str, hint: str | None = None) -> KeyvmError:
    return KeyvmError("demo_failed", message, hint=hint or "Run `keyvm doctor`.")


class _Demo:
    def __init__(self, session: mcp.Client) -> None:
        self._session = session
        self._milliseconds = 0.0
        self._counter = ""

    async def call(self, tool: str, key: str, **arguments: object) -> dict[str, Any]:
        async def show(progress: float, total: float | None, message: str | None) -> None:
            if message and time.monotonic() - started > 1:
                tell(message)

        started = time.monotonic()
        result = await self._session.call_tool(
            tool, {"workspace_key": key, **arguments}, progress_callback=show
        )
        self._milliseconds = (time.monotonic() - started) * 1000
        fields: dict[str, Any] = result.structured_content or {}
        if error := fields.get("error"):
            raise _failed(f"{tool} failed: {error['message']}", error.get("hint"))
        return fields

    def report(self, step: str, remark: str) -> None:
        print(f"{step:<10}{self._milliseconds:>7.0f} ms  {remark}", flush=True)

    async def count(self, key: str, above: int = -1) -> int:
        """Return the counter's latest number, once it is above the given one."""
        give_up_at = time.monotonic() + _COUNT_SECONDS
        wait_ms = 0
        while time.monotonic() < give_up_at:
            read = await self.call("exec_read", key, session_id=self._counter, wait_ms=wait_ms)
            if read["state"] != "running":
                raise _failed(f"The counter in {key} has stopped.")
            numbers = [int(line) for line in read["stdout"].split()]
            if read["stdout_offset"] == 0 and numbers != list(range(1, len(numbers) + 1)):
                raise _failed(f"The counter in {key} has lost its place.")
            if numbers and numbers[-1] > above:
                return numbers[-1]
            wait_ms = 200
        raise _failed(f"The counter in {key} is stuck at {above}.")

    async def run(self, key: str, copy: str) -> None:
        await self.call("workspace_open", key)
        self.report("open", f"{key} is a new Linux machine")
        self._counter = (await self.call("exec", key, command=_COUNTER, background=True))["session_id"]
        self.report("exec", "a process counts in its memory")
        before = await self.count(key, above=4)

        suspended = await self.call("workspace_suspend", key, wait=True)
        if (state := suspended["workspace"]["observed_state"]) != "suspended":
            raise _failed(f"After the suspend, the workspace is {state}.")
        self.report("suspend", f"the count was at {before}; the machine now uses no CPU or RAM")
        woken = await self.count(key, above=before - 1)
        self.report("wake", f"the next call found the count at {woken}")

        await self.call("workspace_fork", key, new_key=copy, wait=True)
        self.report("fork", f"{copy} is a copy, with the same process")
        for name in (key, copy):
            first = await self.count(name, above=woken - 1)
            print(f"{name} counts on: {first} -> {await self.count(name, above=first + 2)}", flush=True)


@asynccontextmanager
async def _deleted_afterwards(client: AsyncClient, prefix: str) -> AsyncIterator[None]:
    try:
        yield
    finally:
        for view in (await client.list_workspaces(prefix=prefix)).data:
            await (await client.get_by_id(view.id)).delete()


async def _run() -> None:
    prefix = f"demo-{secrets.token_hex(3)}/"
    ignored = {start + name for start in PREFIXES for name in ("WORKSPACE_KEY", "WORKSPACE_MODE")}
    env = {name: value for name, value in os.environ.items() if name not in ignored} | _SERVER_SETTINGS
    server = mcp.StdioServerParameters(command=sys.executable, args=["-m", "keyvm", "mcp"], env=env)
    async with AsyncClient() as client:
        # Starting the daemon here keeps that out of the first step's time.
        await client.me()
        async with _deleted_afterwards(client, prefix), mcp.Client(server) as session:
            await session.list_tools()
            await _Demo(session).run(f"{prefix}main", f"{prefix}fork")
        status = await client.daemon_status()
    print(f"Runtime: {status.runtime}. Accelerator: {status.accelerator}. {status.accelerator_reason}")
    print("Both workspaces are deleted. The daemon keeps running until `keyvm stop`.")


def run_demo() -> None:
    try:
        asyncio.run(_run())
    except ExceptionGroup as group:
        # The MCP client's task groups wrap whatever is raised inside them.
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
