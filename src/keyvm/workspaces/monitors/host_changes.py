"""Telling a guest of the host's changes to its mounts, for as long as a program in it watches files."""

import asyncio
import contextlib
import json
import sys
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.protocol import methods
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import Shares
from keyvm.workspaces.config import mounts
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineEnding, MachineWoke
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Supervisor

_WATCHER = [sys.executable, "-B", "-P", "-m", "keyvm.runtimes.sharing.watcher"]
_LINE_BYTES = 2 << 20
# A guest must not be able to make the host read its folders over and over.
_LEAST_SECONDS = 2


class _Watcher(BaseModel):
    since_ns: int


class _Replayed(BaseModel):
    is_watched: bool


class HostChanges:
    def __init__(self, events: Events, supervisor: Supervisor, private_to_host: list[Path]) -> None:
        self._supervisor = supervisor
        self._private_to_host = private_to_host
        self._relays: dict[WorkspaceController, tuple[AgentConnection, asyncio.Task[None]]] = {}
        events.subscribe(MachineWoke, self._on_wake)
        events.subscribe(MachineEnding, lambda event: self._stop(event.workspace))

    def _on_wake(self, event: MachineWoke) -> None:
        workspace = event.workspace
        agent = workspace.agent
        if not agent or (workspace in self._relays and self._relays[workspace][0] is agent):
            return
        self._stop(workspace)
        if workspace.record.mounts and workspace.can("guarded_mounts") and not workspace.works_for:
            relay = partial(self._relay, workspace, agent)
            self._relays[workspace] = agent, self._supervisor.start("host changes", relay)

    def _stop(self, workspace: WorkspaceController) -> None:
        if relay := self._relays.pop(workspace, None):
            relay[1].cancel()

    async def _relay(self, workspace: WorkspaceController, agent: AgentConnection) -> None:
        """Relay until the link ends. A call to a parked guest waits, and does not wake it."""
        with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
            while True:
                watcher = _Watcher.model_validate((await agent.call(methods.MOUNTS_AWAIT_WATCHER({}))).fields)
                started = time.monotonic()
                shares = await mounts.shares_of(workspace, self._private_to_host)
                if failure := await _watch(agent, shares, watcher.since_ns):
                    workspace.notices.add(
                        f"Programs that watch files will not notice the host's edits ({failure}). If the "
                        "host has run out of watches, raise its fs.inotify.max_user_watches."
                    )
                    return
                await asyncio.sleep(started + _LEAST_SECONDS - time.monotonic())


async def _watch(agent: AgentConnection, shares: Shares, since_ns: int) -> str | None:
    """Relay changes until nothing in the guest watches, or return why the host cannot watch."""
    folders = [share for share in shares.folders if share.is_present and not share.is_own]
    settings = {
        "folders": [(str(one.path), one.guest_path) for one in folders if one.path.name != ".git"],
        "skipped": [*shares.hidden, *(str(one.path / path) for one in folders for path in one.private)],
        "since_ns": since_ns,
    }
    process = await asyncio.create_subprocess_exec(
        *_WATCHER, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=_LINE_BYTES
    )
    assert process.stdin
    assert process.stdout
    assert process.stderr
    try:
        process.stdin.write(json.dumps(settings).encode() + b"\n")
        async for line in process.stdout:
            answer = await agent.call(methods.MOUNTS_REPLAY(json.loads(line)))
            if not _Replayed.model_validate(answer.fields).is_watched:
                return None
        return (await process.stderr.read()).decode(errors="replace").strip().rpartition("\n")[2] or "killed"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
