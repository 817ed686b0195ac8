"""Getting a call through to a workspace's agent, whatever the workspace is doing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.models.workspaces import Residency
from keyvm.protocol import methods
from keyvm.protocol.link import LinkDownError
from keyvm.protocol.messages import AnyRequest, Message
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import MachineError
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.config import mounts
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import WorkspaceChanged
from keyvm.workspaces.machine.admission import CALL_WAIT_SECONDS
from keyvm.workspaces.machine.state import Awake, Paused, Reading
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.tasks import Tasks

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
# Clients give up on a silent request after 60 s.
_QUEUE_SECONDS = 20
ANSWER_SECONDS = 120
_LINK_BREAKS = 4
_PING_SECONDS = 5
_STALL_RECHECK_SECONDS = 0.5


def seconds_waited(request: AnyRequest) -> float:
    """Return how long the request lets the agent wait before it answers."""
    return int(request.fields.get("wait_ms", 0) + request.fields.get("grace_ms", 0)) / 1000


async def peek(
    workspace: WorkspaceController, request: AnyRequest, parse: Callable[[Message], T]
) -> T | None:
    """Ask the guest without keeping it awake. Return None if it is not, or parks before it has answered."""
    if not (agent := workspace.ready_agent):
        return None
    try:
        # A guest that is frozen during a call answers only once it is thawed.
        async with asyncio.timeout(_PING_SECONDS + seconds_waited(request)):
            return parse(await agent.call(request))
    except (LinkDownError, TimeoutError):
        return None
    except GUEST_FAULTS as error:
        raise refusals.unresponsive("gave an answer that makes no sense") from error


class Access:
    def __init__(self, limits: Limits, backend: Backend, events: Events, tasks: Tasks) -> None:
        self._limits = limits
        self._backend = backend
        self._events = events
        self._tasks = tasks

    async def _prepare(self, workspace: WorkspaceController, reads_only: bool) -> AgentConnection:
        async def prepare(turn: Turn) -> AgentConnection:
            workspace.require_living()
            if reads_only and self._backend.has_unreported_loss(workspace):
                raise refusals.not_running("offline_unavailable")
            if workspace.state == "running" or reads_only:
                await turn.machine.download()
            if workspace.state == "suspended" and reads_only:
                return await turn.machine.open_reader()
            if workspace.state != "running":
                raise refusals.not_running()
            try:
                if workspace.residency == "resident":
                    return await turn.machine.wake()
                with metrics.WAKES.labels(workspace.residency).time():
                    return await turn.machine.wake()
            except (MachineError, OSError) as error:
                cause = refusals.explain(error, is_start=True)
                raise KeyvmError(
                    "service_unavailable",
                    cause.message,
                    reason=cause.reason or "wake_failed",
                    hint=cause.hint,
                ) from error
            finally:
                self._events.emit(WorkspaceChanged(workspace))

        if workspace.state == "running" and workspace.residency != "resident":
            self._limits.require_slot(workspace)
        return await workspace.run(prepare)

    async def _reach(self, workspace: WorkspaceController, reads_only: bool) -> AgentConnection:
        if isinstance(state := workspace.machine_state, Paused) and state.is_fenced:
            if not reads_only:
                raise _fenced()
            return state.agent
        # An operation may begin while the host folders are looked up, so the agent is asked for again.
        if workspace.ready_agent and await mounts.are_served(workspace) and (agent := workspace.ready_agent):
            return agent
        await _wait_out_stall(workspace)
        # The wake has a task of its own, since it must not stop halfway when its caller goes away.
        preparing = self._tasks.spawn(self._prepare(workspace, reads_only), for_request=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_QUEUE_SECONDS):
                while not (await asyncio.wait([preparing], timeout=_STALL_RECHECK_SECONDS))[0]:
                    await _wait_out_stall(workspace)
        if preparing.done():
            return preparing.result()
        raise KeyvmError(
            "workspace_busy",
            "The workspace is still starting or changing state.",
            hint="Send the request again.",
            retryable=True,
            details={"retry_after_seconds": 0},
            operation_id=workspace.operations[0].id if workspace.operations else None,
        )

    @contextlib.asynccontextmanager
    async def agent(
        self,
        workspace: WorkspaceController,
        *,
        reads_only: bool = False,
        is_transfer: bool = False,
        is_use: bool = True,
    ) -> AsyncIterator[AgentConnection]:
        """Yield the agent. The workspace does not park meanwhile, and a suspend gives transfers time to end.

        LinkDownError passes through; any other misbehaviour of the guest becomes a KeyvmError.
        """
        try:
            with (
                workspace.activity.calls.add(None),
                contextlib.nullcontext() if is_use else workspace.activity.uncounted(),
            ):
                if is_use:
                    await workspace.cancel_suspend_when_idle()
                agent = await self._reach(workspace, reads_only)
                with workspace.activity.transfers.add(None) if is_transfer else contextlib.nullcontext():
                    yield agent
        except LinkDownError:
            raise
        except TimeoutError as error:
            if error.errno:
                # One of the caller's own sockets has timed out.
                raise
            if workspace.stalls or (workspace.state == "running" and workspace.residency == "frozen"):
                # Only a machine that is held for lack of memory stays frozen during a call.
                raise refusals.no_memory() from error
            if workspace.agent:
                self._tasks.spawn(_close_if_silent(workspace.agent))
            raise refusals.unresponsive() from error
        except GUEST_FAULTS as error:
            raise refusals.unresponsive("gave an answer that makes no sense") from error
        finally:
            if is_use:
                workspace.note_use()

    async def ask(
        self,
        workspace: WorkspaceController,
        question: Callable[[AgentConnection], Awaitable[T]],
        *,
        reads_only: bool = False,
        waits: float = 0,
        is_use: bool = True,
    ) -> T:
        """Ask again if the link drops. The agent recognises a repeat by its session id or idempotency key."""
        breaks = 0
        while breaks < _LINK_BREAKS:
            try:
                async with self.agent(workspace, reads_only=reads_only, is_use=is_use) as agent:
                    async with asyncio.timeout(ANSWER_SECONDS + waits):
                        return await question(agent)
            except LinkDownError:
                # The daemon itself ends the link of a machine that it saves, as often as it has to.
                breaks += isinstance(workspace.machine_state, Awake | Paused | Reading)
        raise refusals.unresponsive("keeps breaking its link")

    async def call(self, workspace: WorkspaceController, request: AnyRequest, reply: type[M]) -> M:
        """Ask a question that has one answer, and check that against a model."""

        async def question(agent: AgentConnection) -> M:
            return reply.model_validate((await agent.call(request)).fields)

        return await self.ask(workspace, question)

    async def send(self, workspace: WorkspaceController, request: AnyRequest) -> Message:
        """Ask a question whose answer the caller checks itself."""
        return await self.ask(workspace, lambda agent: agent.call(request), waits=seconds_waited(request))

    def hint(self, workspace: WorkspaceController) -> Residency:
        """Begin to wake a parked workspace, and say how far it was parked."""
        if workspace.is_file_first:
            return "resident"
        if (
            workspace.state in ("suspended", "suspending", "failed")
            and workspace.record.desired_state != "deleted"
        ):
            raise refusals.not_running()
        residency = workspace.residency if workspace.state == "running" else "restoring"
        workspace.note_use()
        if residency in ("frozen", "hibernated"):
            self._tasks.spawn(self._prepare(workspace, reads_only=False))
        return residency


async def _wait_out_stall(workspace: WorkspaceController) -> None:
    try:
        async with asyncio.timeout(CALL_WAIT_SECONDS):
            await workspace.stalls.wait_for_end()
    except TimeoutError:
        raise refusals.no_memory() from None


async def _close_if_silent(agent: AgentConnection) -> None:
    """Close a link that stray bytes have put out of step. One slow call must not cut the others off."""
    try:
        async with asyncio.timeout(_PING_SECONDS):
            await agent.call(methods.PING({}))
    except GUEST_FAULTS:
        agent.close()


def _fenced() -> KeyvmError:
    return KeyvmError(
        "workspace_busy",
        "A burst holds the workspace until it has applied its changes.",
        reason="workspace_fenced",
        hint="Send the request again when it has ended.",
        retryable=True,
        details={"retry_after_seconds": 1},
    )


def cut_off() -> KeyvmError:
    return KeyvmError(
        "service_unavailable",
        "The workspace changed state during the transfer.",
        reason="transfer_interrupted",
        hint="Send the request again, with the same Idempotency-Key if it had one.",
        retryable=True,
    )
