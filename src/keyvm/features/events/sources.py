"""Turning what the core, the builds, the ports and the guests report into a project's events."""

import asyncio
import contextlib
import time
import weakref
from functools import partial
from typing import Any, Literal

from cachetools import TTLCache
from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.features.builds.job import BuildChanged
from keyvm.features.events.log import EventLog
from keyvm.features.ports.exposures import PortExposed, PortUnexposed
from keyvm.models.commands import SessionId
from keyvm.protocol import methods
from keyvm.runtimes.connection import AgentConnection
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import (
    ConnectionDenied,
    ExecutionEnded,
    MachineWoke,
    OperationEnded,
    StateChanged,
)
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Supervisor

# A guest is hostile, and must not fill the database.
_EVENTS_PER_SECOND = 100
_LEAST_PAUSE_SECONDS = 0.05
_DENIALS_PER_MINUTE = 60


class _Data(BaseModel):
    port: int | None = Field(None, ge=1, le=65_535)
    session_id: SessionId | None = None
    kind: Literal["command", "service"] | None = None
    state: Literal["exited", "failed_to_start"] | None = None
    exit_code: int | None = Field(None, ge=-1, le=255)
    term_signal: int | None = Field(None, ge=1, le=64)
    timed_out: bool | None = None
    canceled: bool | None = None
    out_of_memory: bool | None = None


class _Entry(BaseModel):
    number: int
    at: float
    type: Literal["command.ended", "port.opened", "port.closed"]
    data: _Data


class _Entries(BaseModel):
    entries: list[_Entry] = Field(min_length=1, max_length=200)


class EventSources:
    def __init__(self, log: EventLog, events: Events, supervisor: Supervisor) -> None:
        self._log = log
        self._supervisor = supervisor
        self._followed = weakref.WeakSet[AgentConnection]()
        # A guest that is saved before it hears that these have arrived sends them again.
        self._last_entries = weakref.WeakKeyDictionary[WorkspaceController, list[_Entry]]()
        self._denied = weakref.WeakKeyDictionary[WorkspaceController, TTLCache[object, None]]()
        events.subscribe(StateChanged, self._on_state)
        events.subscribe(OperationEnded, self._on_operation)
        events.subscribe(
            ExecutionEnded, lambda event: self._add(event.workspace, "command.ended", event.outcome)
        )
        events.subscribe(ConnectionDenied, self._on_denial)
        events.subscribe(MachineWoke, self._on_wake)
        events.subscribe(BuildChanged, self._on_build)
        events.subscribe(
            PortExposed, lambda event: self._add(event.workspace, "port.exposed", {"port": event.port})
        )
        events.subscribe(
            PortUnexposed, lambda event: self._add(event.workspace, "port.unexposed", {"port": event.port})
        )

    def _add(self, workspace: WorkspaceController, kind: str, data: dict[str, Any]) -> None:
        if (record := workspace.record).purpose != "scratch":
            self._log.add(record.project_id, kind, data, record)

    def _on_state(self, event: StateChanged) -> None:
        workspace = event.workspace
        if event.is_of_lifecycle:
            self._add(workspace, f"workspace.{workspace.state}", {})
        elif workspace.state == "running" and workspace.residency != "restoring":
            kind = "workspace.woke" if workspace.residency == "resident" else "workspace.parked"
            self._add(workspace, kind, {"residency": workspace.residency})

    def _on_operation(self, event: OperationEnded) -> None:
        record = event.operation
        data = {"operation_id": record.id, "kind": record.kind}
        if record.error:
            data["error_code"] = record.error["code"]
        self._add(event.workspace, f"operation.{record.state}", data)

    def _on_denial(self, event: ConnectionDenied) -> None:
        """Tell of each destination once a minute at most, since programs try again and again."""
        recent = self._denied.setdefault(event.workspace, TTLCache(_DENIALS_PER_MINUTE, 60, time.monotonic))
        if (destination := (event.denial.host, event.denial.port)) not in recent and len(
            recent
        ) < recent.maxsize:
            recent[destination] = None
            self._add(
                event.workspace, "network.denied", event.denial.model_dump(include={"host", "port", "reason"})
            )

    def _on_build(self, event: BuildChanged) -> None:
        build = event.job.view()
        data = {"build_id": build.id, "template": build.template_slug, "version": build.target_version}
        self._log.add(event.job.record.project_id, f"build.{build.state}", data)

    def _on_wake(self, event: MachineWoke) -> None:
        workspace = event.workspace
        if (agent := workspace.agent) and agent not in self._followed and not workspace.works_for:
            self._followed.add(agent)
            self._supervisor.start("guest events", partial(self._follow, workspace, agent))

    async def _follow(self, workspace: WorkspaceController, agent: AgentConnection) -> None:
        """Fetch the guest's journal until the link ends. The call waits while the guest is parked."""
        after = 0
        with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
            while True:
                answer = await agent.call(methods.JOURNAL_FETCH({"after": after}))
                entries = _Entries.model_validate(answer.fields).entries
                known = self._last_entries.get(workspace, [])
                if missed := after and entries[0].number - after - 1:
                    self._add(workspace, "events.dropped", {"count": min(abs(missed), 1 << 31)})
                for entry in entries:
                    if entry not in known:
                        self._add(workspace, entry.type, entry.data.model_dump(exclude_none=True))
                self._last_entries[workspace] = entries
                after = entries[-1].number
                await asyncio.sleep(max(len(entries) / _EVENTS_PER_SECOND, _LEAST_PAUSE_SECONDS))
