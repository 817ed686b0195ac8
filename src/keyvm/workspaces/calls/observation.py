"""Looking at a workspace without using it. Nothing here keeps it from parking, or postpones its expiry."""

import asyncio
import contextlib
import time
import uuid
import weakref
from typing import TypeVar

from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.models.base import Page
from keyvm.models.commands import ListedCommand
from keyvm.models.events import Metrics
from keyvm.models.files import Watch, WatchChanges
from keyvm.protocol import methods
from keyvm.protocol.messages import AnyRequest
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.host import processes
from keyvm.store.records import now
from keyvm.workspaces.calls.access import Access, peek
from keyvm.workspaces.calls.files import guest_path
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineWoke, StateChanged, WorkspaceEvent

M = TypeVar("M", bound=BaseModel)
_LOOK_SECONDS = 0.1
_SAMPLE_SECONDS = 0.25
_LISTED_COMMANDS = 200


class _Usage(BaseModel):
    memory_used_bytes: int = Field(ge=0)
    disk_used_bytes: int = Field(ge=0)


async def _peek(workspace: WorkspaceController, request: AnyRequest, reply: type[M]) -> M | None:
    return await peek(workspace, request, lambda answer: reply.model_validate(answer.fields))


async def _cpu_millis(workspace: WorkspaceController) -> int:
    if not workspace.ready_agent or not workspace.machine or not (pid := workspace.machine.pid):
        return 0
    before = await asyncio.to_thread(processes.cpu_seconds, pid)
    began = time.monotonic()
    await asyncio.sleep(_SAMPLE_SECONDS)
    used = await asyncio.to_thread(processes.cpu_seconds, pid) - before
    return max(round(used / (time.monotonic() - began) * 1000), 0)


class Observation:
    def __init__(self, access: Access, events: Events) -> None:
        self._access = access
        # A workspace's commands cannot change while it sleeps.
        self._lists = weakref.WeakKeyDictionary[WorkspaceController, Page[ListedCommand]]()
        events.subscribe(MachineWoke, self._forget_list)
        events.subscribe(StateChanged, self._on_state)

    def _forget_list(self, event: WorkspaceEvent) -> None:
        self._lists.pop(event.workspace, None)

    def _on_state(self, event: StateChanged) -> None:
        # A rollback replaces a workspace's memory, and may leave it suspended.
        if event.workspace.operations:
            self._forget_list(event)

    async def metrics(self, workspace: WorkspaceController) -> Metrics:
        cpu_millis = await _cpu_millis(workspace)
        usage = None
        # An agent may be too old to measure.
        with contextlib.suppress(KeyvmError):
            usage = await _peek(workspace, methods.USAGE({}), _Usage)
        size = Size.of(workspace.record)
        return Metrics(
            at=now(),
            state=workspace.state,
            residency=workspace.residency,
            cpu_millis=cpu_millis,
            cpu_limit_millis=size.cpus * 1000,
            memory_limit_bytes=size.memory_mib << 20,
            disk_limit_bytes=size.disk_gib << 30,
            **(usage.model_dump() if usage else {}),
        )

    async def commands(self, workspace: WorkspaceController) -> Page[ListedCommand]:
        """List the commands. A parked workspace is woken once to ask it, and parks again at once."""
        request = methods.EXEC_LIST({"limit": _LISTED_COMMANDS})

        async def ask(agent: AgentConnection) -> Page[ListedCommand]:
            return Page[ListedCommand].model_validate((await agent.call(request)).fields)

        if listed := await _peek(workspace, request, Page[ListedCommand]) or self._lists.get(workspace):
            return listed
        listed = await self._access.ask(workspace, ask, reads_only=True, is_use=False)
        self._lists[workspace] = listed
        return listed

    async def start_watch(self, workspace: WorkspaceController, path: str, recursive: bool) -> Watch:
        watch = Watch(id=uuid.uuid4().hex, cursor=0)

        async def start(agent: AgentConnection) -> None:
            fields: methods.StartWatch = {
                "watch_id": watch.id,
                "path": guest_path(agent, path),
                "recursive": recursive,
            }
            await agent.call(methods.WATCHES_START(fields))

        await self._access.ask(workspace, start)
        return watch

    async def read_watch(
        self, workspace: WorkspaceController, watch_id: str, after: int | None, wait_ms: int
    ) -> WatchChanges:
        """Wait for changes. A workspace that sleeps has none to tell until something else wakes it."""
        give_up_at = time.monotonic() + wait_ms / 1000
        while True:
            workspace.require_living()
            left = max(give_up_at - time.monotonic(), 0)
            request = methods.WATCHES_READ(
                {"watch_id": watch_id, "after": after, "wait_ms": int(left * 1000)}
            )
            if changes := await _peek(workspace, request, WatchChanges):
                return changes
            if not left:
                return WatchChanges(changes=[], cursor=after or 0)
            await asyncio.sleep(_LOOK_SECONDS)

    async def stop_watch(self, workspace: WorkspaceController, watch_id: str) -> None:
        """End a watch. That of a sleeping workspace is left until another needs its place."""
        await peek(workspace, methods.WATCHES_STOP({"watch_id": watch_id}), lambda _: None)
