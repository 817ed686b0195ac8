"""A command on a larger copy of a workspace, whose changes are then applied to the workspace itself.

The changes are stored before the first is applied, so an apply that was cut short can always be finished.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.models.commands import Burst, ExecRequest, Session
from keyvm.models.workspaces import OperationResult
from keyvm.protocol import methods
from keyvm.runtimes.abilities import runtime_with
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import RunRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.bursts.rules import (
    agent_too_old,
    describe_conflicts,
    interrupted,
    note_failure,
    size_of,
    unavailable,
    wants_burst,
)
from keyvm.workspaces.bursts.sessions import BurstSession
from keyvm.workspaces.calls import layers
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import Deleting, DiskReplacing, ExecutionEnded
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.scratch.machines import NoRoomError, Scratch, record_like

# A burst cannot be cancelled, so it always has a time limit.
_USUAL_TIMEOUT_MS = 3_600_000
_DELETION_CHECK_SECONDS = 0.5
_OF_THE_COMMAND = (
    "state",
    "exit_code",
    "term_signal",
    "timed_out",
    "out_of_memory",
    "error",
    "started_at",
    "ended_at",
)


@dataclass(frozen=True)
class RunBurst(Operation):
    kind = "burst"
    session_id: str
    bursts: "Bursts"

    def input(self) -> dict[str, Any]:
        return {"session_id": self.session_id}

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        await self.bursts.perform(turn, self.session_id)
        return OperationResult()


@dataclass
class Bursts:
    store: Store
    blobs: Blobs
    events: Events
    dispatcher: Dispatcher
    lifecycle: Lifecycle
    access: Access
    commands: Commands
    scratch: Scratch
    host_mib: int
    # This has each burst's workspace and session id, so that other sessions need no query.
    _known: set[tuple[str, str]] = field(default_factory=set)
    _live: dict[tuple[str, str], BurstSession] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.events.subscribe(Deleting, self._forget)
        self.events.subscribe(DiskReplacing, self._void_waiting_changes)

    async def load(self, **equal: object) -> None:
        for record in await self.store.find(RunRecord, kind="burst", **equal):
            self._known.add((record.workspace_id, record.name))
            if not record.completed_at:
                session = Session.model_validate(record.result["session"])
                failed = note_failure(record, session, interrupted())
                result = failed.result | {"session": session.model_dump(mode="json")}
                await self.store.save(replace(failed, result=result, completed_at=now()))

    async def find(self, workspace: WorkspaceController, session_id: str) -> BurstSession | None:
        if (key := (workspace.id, session_id)) not in self._known or key in self._live:
            return self._live.get(key)
        if not (record := await self.store.find_one(RunRecord, workspace_id=workspace.id, name=session_id)):
            return None
        found = BurstSession(workspace, record)
        await asyncio.to_thread(found.load_output, self.blobs)
        return self._live.get(key, found)

    async def start(self, workspace: WorkspaceController, request: ExecRequest) -> BurstSession | None:
        """Start a burst, or find a known one and finish its apply. Return None for an ordinary command."""
        key = workspace.id, request.session_id
        if not wants_burst(request) and key not in self._known:
            return None
        async with self.dispatcher.lock(("burst", workspace.id)):
            if burst := await self.find(workspace, request.session_id):
                if burst.is_active:
                    return burst
                burst.burst.replayed = True
                if "layer" not in burst.record.blobs:
                    return burst
            elif request.burst != "always":
                return None
            if workspace.state != "running":
                raise refusals.not_running()
            self.dispatcher.refuse_while_stopping()
            burst = burst or await self._new(workspace, request)
            burst.is_active = True
            self._live[key] = burst
            try:
                await self.lifecycle.add(workspace, RunBurst(request.session_id, self))
            except KeyvmError:
                del self._live[key]
                raise
            return burst

    async def _new(self, workspace: WorkspaceController, request: ExecRequest) -> BurstSession:
        if not workspace.can("layers"):
            message = (
                f"The {workspace.record.runtime} runtime cannot run a burst; {runtime_with('layers')} can."
            )
            raise unavailable("not_available", message)
        if workspace.record.mounts or attachments.attached(workspace.record, "volume"):
            raise unavailable(
                "shared_volumes", "A copy could not keep its changes to volumes or host folders apart."
            )
        self.commands.start_fields(workspace, request)
        if any(workspace_id == workspace.id for workspace_id, _ in self._live):
            raise unavailable("workspace_fenced", "Another burst holds the workspace.", "Wait for its end.")
        for earlier in await self.store.find(RunRecord, workspace_id=workspace.id):
            if "layer" in earlier.blobs:
                hint = f"Repeat the burst with the session_id {earlier.name} first."
                raise unavailable("apply_pending", "An earlier burst's changes are not all applied.", hint)
        size = size_of(workspace, request, self.host_mib)
        session = Session(session_id=request.session_id, state="running", created_at=now(), burst=size)
        result = {"session": session.model_dump(mode="json")}
        record = RunRecord(
            workspace_id=workspace.id, kind="burst", name=request.session_id, fingerprint="", result=result
        )
        await self.store.save(record)
        self._known.add((workspace.id, request.session_id))
        return BurstSession(workspace, record, request)

    def _keys_of(self, workspace: WorkspaceController) -> set[tuple[str, str]]:
        return {key for key in self._known if key[0] == workspace.id}

    async def _forget(self, event: Deleting) -> None:
        if keys := self._keys_of(event.workspace):
            await self.store.delete_all(RunRecord, workspace_id=event.workspace.id, kind="burst")
            self._known -= keys - self._live.keys()

    async def _void_waiting_changes(self, event: DiskReplacing) -> None:
        """Void the changes that wait to be applied, which belong to the files that are being replaced."""
        if self._keys_of(event.workspace):
            event.void.extend(await self.store.find(RunRecord, workspace_id=event.workspace.id, kind="burst"))

    async def perform(self, turn: Turn, session_id: str) -> None:
        """Run a burst. A failure is the session's, and not the operation's."""
        workspace = turn.workspace
        key = workspace.id, session_id
        began = time.monotonic()
        burst = await self.find(workspace, session_id)
        if not burst or not (burst.request or "layer" in burst.record.blobs):
            return
        burst.is_active = True
        self._live[key] = burst
        try:
            await self._run_unless_deleted(turn, burst)
        except Exception as error:
            burst.record = note_failure(burst.record, burst.session, refusals.explain(error))
        finally:
            turn.machine.unfence()
            command_ms = burst.burst.timings.get("exec_ms", 0) if burst.request else 0
            burst.burst.overhead_ms += round((time.monotonic() - began) * 1000) - command_ms
        try:
            burst.record = replace(burst.record, completed_at=now())
            outcome = burst.describe().model_dump(
                include={"session_id", "exit_code", "timed_out"}, exclude_none=True
            )
            self.events.emit(ExecutionEnded(turn.workspace, outcome | {"kind": "burst"}))
            await self._save(burst)
            if workspace.state == "running" and workspace.record.desired_state != "deleted":
                await turn.machine.wake()
        finally:
            workspace.note_use()
            burst.is_active = False
            del self._live[key]
            burst.announce()

    async def _save(self, burst: BurstSession, **blobs: str) -> None:
        blobs |= await asyncio.to_thread(burst.store_output, self.blobs)
        result = burst.record.result | {"session": burst.session.model_dump(mode="json")}
        record = replace(burst.record, blobs=burst.record.blobs | blobs, result=result)
        await self.store.save(record)
        burst.record = record

    async def _run_unless_deleted(self, turn: Turn, burst: BurstSession) -> None:
        work = self.scratch.spawn(self._run(turn, burst))
        while not (await asyncio.wait([work], timeout=_DELETION_CHECK_SECONDS))[0]:
            if turn.workspace.record.desired_state == "deleted" and not work.cancelling():
                work.cancel()
        if work.cancelled():
            raise interrupted()
        if failure := work.result():
            raise failure

    async def _run(self, turn: Turn, burst: BurstSession) -> Exception | None:
        try:
            if turn.workspace.state != "running":
                raise interrupted()
            await turn.machine.wake()
            await turn.machine.pause()
            if burst.request:
                await self._run_on_a_copy(turn, burst, burst.request)
            if "layer" in burst.record.blobs:
                await self._apply(turn, burst)
        except NoRoomError:
            return unavailable(
                "host_capacity", "The host has no memory for the burst just now.", "Ask for less."
            )
        except Exception as error:
            return error
        return None

    async def _run_on_a_copy(self, turn: Turn, burst: BurstSession, request: ExecRequest) -> None:
        workspace = turn.workspace

        async def copy(draft: Path) -> None:
            await turn.machine.copy_to(draft, lasts=False)
            source = await turn.machine.fence()
            open_files.extend(await layers.find_open_files(source))
            if not workspace.can("pipes_on_disk"):
                pipes.extend(await layers.find_pipes(source))

        pipes: list[methods.Pipe] = []
        open_files: list[methods.OpenFile] = []
        summary = burst.burst
        record = replace(record_like(workspace.record), cpus=summary.vcpus, memory_mib=summary.memory_mib)
        request = request.model_copy(update={"timeout_ms": request.timeout_ms or _USUAL_TIMEOUT_MS})
        async with (
            self.scratch.machine(record, works_for=workspace, copy=copy) as machine,
            self.access.agent(machine) as agent,
        ):
            await layers.make_pipes(agent, pipes)
            await layers.mark(agent, open_files=open_files)
            with _timed(summary, "exec_ms"):
                ended = await self.commands.run_to_end(machine, request, burst.take_output)
            for name in _OF_THE_COMMAND:
                setattr(burst.session, name, getattr(ended, name))
            for notice in machine.notices.take():
                workspace.notices.add(notice)
            if ended.state == "lost":
                raise interrupted()
            if ended.state == "exited":
                with _timed(summary, "export_ms"):
                    layer = await layers.export(agent, self.blobs, with_fingerprints=True)
                burst.session.burst = summary.model_copy(update=layer.model_dump(exclude={"blob"}))
                await self._save(burst, layer=layer.blob)

    async def _apply(self, turn: Turn, burst: BurstSession) -> None:
        agent = await turn.machine.fence()
        record = burst.record
        fields: methods.ApplyLayer = {"skip": record.result.get("applied_entries", 0)}
        suffix = f".burst-{record.blobs['layer'][:8]}"
        # Only the first attempt has the request. Before any later one, the workspace has run.
        if not burst.request:
            if not layers.finds_conflicts(agent):
                raise agent_too_old()
            ended_at = burst.session.ended_at or record.created_at
            fields["resumed"] = {"since_ns": int(ended_at.timestamp() * 1e9), "suffix": suffix}
        with _timed(burst.burst, "apply_ms"):
            applied = await layers.apply(
                agent, layers.chunks_of(self.blobs.path(record.blobs["layer"])), fields
            )
        if applied.conflicts:
            turn.workspace.notices.add(describe_conflicts(applied, suffix))
        burst.session.burst = burst.burst.model_copy(update=applied.model_dump())
        blobs = {name: blob for name, blob in record.blobs.items() if name != "layer"}
        burst.record = replace(record, blobs=blobs)
        burst.burst.applied = True
        burst.burst.error = None


@contextlib.contextmanager
def _timed(summary: Burst, name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    summary.timings[name] = round((time.monotonic() - began) * 1000)
