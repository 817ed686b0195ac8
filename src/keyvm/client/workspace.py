"""The handle on one workspace, with its lifecycle methods and its commands, files and ports."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from keyvm.client import operations
from keyvm.client.connection.cell import Cell
from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, checked, once, parse
from keyvm.client.resources.approvals import wait_for_person
from keyvm.client.resources.browser import AsyncBrowser
from keyvm.client.resources.code import AsyncCode
from keyvm.client.resources.commands import AsyncCommands
from keyvm.client.resources.computer import AsyncComputer
from keyvm.client.resources.file_first import AsyncExecutions, AsyncRevisions
from keyvm.client.resources.files import AsyncFiles
from keyvm.client.resources.git import AsyncGit
from keyvm.client.resources.ports import AsyncPorts
from keyvm.client.resources.templates import VersionOptions
from keyvm.client.resources.terminals import AsyncProcesses, AsyncTerminals
from keyvm.client.resources.volumes import AsyncVolumes
from keyvm.client.tracing import current_trace
from keyvm.models.accounts import AgentSession
from keyvm.models.approvals import EgressAsk, EgressOutcome
from keyvm.models.base import Page
from keyvm.models.checkpoints import Checkpoint, RollbackRequest, SnapshotRequest, UpgradeRequest
from keyvm.models.computer import ComputerUse
from keyvm.models.egress import EgressPolicy, EgressView
from keyvm.models.events import Metrics
from keyvm.models.policies import IdlePolicyRequest, IdleView, Keepalive, KeepaliveRequest, LabelsRequest
from keyvm.models.secrets import Binding, BindingRequest
from keyvm.models.sizes import ResizeRequest
from keyvm.models.templates import Build, SaveReply, SaveRequest
from keyvm.models.volumes import Attachment, AttachRequest
from keyvm.models.workspaces import (
    AttachmentReply,
    ForkManyReply,
    ForkManyRequest,
    ForkRequest,
    LifecycleReply,
    Operation,
    Residency,
    RetentionPolicy,
    SuspendWhenIdleReply,
    SuspendWhenIdleRequest,
    WakeHint,
    WorkspaceView,
)


class Size(TypedDict, total=False):
    cpu_millis: int | None
    memory_mib: int | None
    disk_gib: int | None
    allocation_mode: str | None
    memory_mib_held: int | None


def caps_of(size: Size) -> dict[str, object] | None:
    return {name: value for name, value in size.items() if value is not None} or None


class AsyncWorkspace:
    """A handle on one workspace id. Lifecycle methods return once done, or at once with `wait=False`.

    A `timeout` ends the wait, not the operation.
    """

    def __init__(self, transport: Transport, view: WorkspaceView) -> None:
        self.view = view
        """The workspace as it was at the last lifecycle call or `refresh`."""
        self.operation: Operation | None = None
        """The operation of the last lifecycle call, if it needed one."""
        self.created = False
        """Whether the call that returned this handle made the workspace."""
        self.notice: str | None = None
        """What the open that returned this handle asked for and did not get, such as another template."""
        self._transport = transport
        self._cell = Cell(transport, view.id)
        self.commands = AsyncCommands(self._cell)
        self.code = AsyncCode(self._cell)
        self.files = AsyncFiles(self._cell)
        self.terminals = AsyncTerminals(self._cell)
        self.processes = AsyncProcesses(self._cell)
        self.git = AsyncGit(self._cell)
        self.ports = AsyncPorts(transport, self._cell)
        self.browser = AsyncBrowser(self._cell)
        self.computer = AsyncComputer(self._cell, self.ports)
        self.executions = AsyncExecutions(self._cell)
        self.revisions = AsyncRevisions(self._cell)

    @classmethod
    def _from_reply(cls, transport: Transport, reply: LifecycleReply, created: bool) -> "AsyncWorkspace":
        workspace = cls(transport, reply.workspace)
        workspace.operation = reply.operation
        workspace.created = created
        workspace.notice = reply.notice
        if reply.notice and (trace := current_trace()):
            trace.notices.append(reply.notice)
        workspace._cell.keep_token(reply.tool_token)
        return workspace

    @property
    def id(self) -> str:
        return self.view.id

    @property
    def key(self) -> str:
        return self.view.workspace_key

    def __repr__(self) -> str:
        return f"<workspace {self.key!r} {self.id}>"

    async def refresh(self) -> WorkspaceView:
        self.view = await operations.read_view(self._transport, self.id)
        return self.view

    async def suspend(
        self, *, wait: bool = True, durable: bool = False, force: bool = False, timeout: float | None = None
    ) -> Operation | None:
        """Save memory and processes, and stop the machine. `durable` also waits until that is on disk.

        If the processes cannot be saved, it fails and they run on. With `force`, they are given up instead.
        """
        exchange = Exchange("POST", f"{self._cell.path}/suspend", body={"force": True} if force else None)
        reply, progress = await operations.perform(
            self._transport, "suspend", exchange, wait=wait or durable, timeout=timeout
        )
        self._remember(reply)
        if durable and reply.operation:
            self.operation = await operations.wait_until_durable(self._transport, progress, timeout)
        return self.operation

    async def suspend_when_idle(self, after_seconds: int) -> SuspendWhenIdleReply:
        """Suspend after this much idle time, unless a command or file call comes first."""
        body = checked(SuspendWhenIdleRequest, after_seconds=after_seconds)
        exchange = Exchange("POST", f"{self._cell.path}/suspend-when-idle", body=body, headers=once())
        reply = parse(SuspendWhenIdleReply, await self._transport.send(exchange))
        self.view = reply.workspace
        return reply

    async def cancel_suspend_when_idle(self) -> None:
        exchange = Exchange("DELETE", f"{self._cell.path}/suspend-when-idle")
        self.view = parse(WorkspaceView, await self._transport.send(exchange))

    async def resume(self, *, wait: bool = True, timeout: float | None = None) -> Operation | None:
        """Resume the workspace and return the operation, or return None if it is already running."""
        if resumed := await self._cell.resume("resume", wait=wait, timeout=timeout):
            return self._remember(resumed[0])
        await self.refresh()
        self.operation = None
        return None

    async def fork(
        self,
        key: str,
        *,
        labels: Mapping[str, str] | None = None,
        lifetime: str | None = None,
        wait: bool = True,
        timeout: float | None = None,
        **size: Unpack[Size],
    ) -> "AsyncWorkspace":
        """Copy files, memory and processes to a key that is not in use."""
        label = self._transport.config.agent_label
        body = checked(
            ForkRequest, key=key, labels=labels, lifetime=lifetime, caps=caps_of(size), agent_label=label
        )
        exchange = Exchange("POST", f"{self._cell.path}/fork", body=body)
        reply, _ = await operations.perform(self._transport, "fork", exchange, wait=wait, timeout=timeout)
        return self._from_reply(self._transport, reply, created=True)

    async def fork_many(
        self,
        keys: Sequence[str],
        *,
        labels: Mapping[str, str] | None = None,
        lifetime: str | None = None,
        wait: bool = True,
        timeout: float | None = None,
        **size: Unpack[Size],
    ) -> list["AsyncWorkspace"]:
        """Fork the workspace to several keys, all from the same instant. `timeout` applies to each fork."""
        body = checked(ForkManyRequest, keys=keys, labels=labels, lifetime=lifetime, caps=caps_of(size))
        exchange = Exchange("POST", f"{self._cell.path}/fork-many", body=body, headers=once())
        replies = parse(ForkManyReply, await self._transport.send(exchange)).forks
        copies = [self._from_reply(self._transport, reply, created=True) for reply in replies]
        for copy in copies:
            if wait and copy.operation:
                copy.operation = await operations.wait_for(self._transport, copy.operation.id, False, timeout)
                await copy.refresh()
        return copies

    async def _perform(self, action: str, exchange: Exchange, wait: bool, timeout: float | None) -> Operation:
        exchange.path = self._cell.path + exchange.path
        reply, _ = await operations.perform(self._transport, action, exchange, wait=wait, timeout=timeout)
        operation = self._remember(reply)
        assert operation
        return operation

    async def delete(self, *, wait: bool = True, timeout: float | None = None) -> Operation | None:
        """Destroy the workspace for good. Its key is then free for a new one."""
        return await self._perform("delete", Exchange("DELETE", ""), wait, timeout)

    async def close(self, *, wait: bool = True, timeout: float | None = None) -> Operation:
        """End a workspace whose lifetime is `session`, which deletes it."""
        return await self._perform("delete", Exchange("POST", "/close"), wait, timeout)

    async def resize(
        self, *, at_least: bool = False, wait: bool = True, timeout: float | None = None, **size: Unpack[Size]
    ) -> Operation:
        """Resize the workspace. The result says when each of `memory`, `cpu` and `disk` changes."""
        body = checked(ResizeRequest, at_least=at_least, **size)
        exchange = Exchange("PATCH", f"{self._cell.path}/caps", body=body, headers=once())
        answer = (await self._transport.send(exchange)).json()
        operation_id = answer.get("operation_id") or answer["operation"]["id"]
        if wait:
            self.operation = await operations.wait_for(self._transport, operation_id, False, timeout)
        else:
            self.operation = await operations.read_operation(self._transport, operation_id)
        await self.refresh()
        return self.operation

    async def checkpoint(
        self, name: str | None = None, *, wait: bool = True, timeout: float | None = None
    ) -> Operation:
        """Save files, memory and processes under a name. An earlier checkpoint of that name is renamed."""
        body = checked(SnapshotRequest, label=name)
        return await self._perform("checkpoint", Exchange("POST", "/snapshot", body=body), wait, timeout)

    async def checkpoints(self) -> list[Checkpoint]:
        """Return the workspace's checkpoints, oldest first."""
        return (await self._transport.call(Page[Checkpoint], "GET", f"{self._cell.path}/checkpoints")).data

    async def delete_checkpoint(self, name: str) -> None:
        await self._transport.send(Exchange("DELETE", f"{self._cell.path}/checkpoints", {"checkpoint": name}))

    async def rollback(self, name: str, *, wait: bool = True, timeout: float | None = None) -> Operation:
        """Go back to a checkpoint. The state that this replaces is kept as `before-rollback`."""
        body = checked(RollbackRequest, checkpoint=name)
        return await self._perform("rollback", Exchange("POST", "/rollback", body=body), wait, timeout)

    async def reset(self, *, wait: bool = True, timeout: float | None = None) -> Operation:
        """Start again from the template. The state that this replaces is kept as `before-reset`."""
        return await self._perform(
            "reset", Exchange("POST", "/reset", body={"confirm_destructive": True}), wait, timeout
        )

    async def upgrade(self, *, at: str = "now", wait: bool = True, timeout: float | None = None) -> Operation:
        """Reboot with the current guest agent and any pending size. Files stay and processes end."""
        return await self._perform(
            "upgrade", Exchange("POST", "/upgrade", body=checked(UpgradeRequest, at=at)), wait, timeout
        )

    async def _put(self, path: str, body: dict[str, object] | None) -> WorkspaceView:
        self.view = await self._transport.call(WorkspaceView, "PUT", self._cell.path + path, body=body)
        return self.view

    async def set_labels(self, labels: Mapping[str, str]) -> WorkspaceView:
        """Replace all of the workspace's labels."""
        return await self._put("/labels", checked(LabelsRequest, labels=labels))

    async def set_idle_policy(self, policy: str | None) -> WorkspaceView:
        return await self._put("/idle-policy", checked(IdlePolicyRequest, idle_policy=policy or "adaptive"))

    async def set_retention(self, delete_after_idle_days: int | None) -> WorkspaceView:
        """Have the workspace deleted after this many idle days. With None, the project's policy applies."""
        days = delete_after_idle_days
        return await self._put(
            "/retention", None if days is None else checked(RetentionPolicy, delete_after_idle_days=days)
        )

    async def set_computer_use(self, enabled: bool | None) -> ComputerUse:
        """Switch the desktop on or off. With None, the template's setting applies."""
        exchange = Exchange("PUT", f"{self._cell.path}/computer-use", body={"enabled": enabled})
        self.view.computer_use = parse(ComputerUse, await self._transport.send(exchange))
        return self.view.computer_use

    async def idle(self) -> IdleView:
        """Return how long the workspace has been idle. Asking neither wakes it nor counts as activity."""
        return parse(IdleView, await self._cell.send(Exchange("GET", "/idle"), wake=False))

    async def metrics(self) -> Metrics:
        """Return the CPU, memory and disk in use. Asking neither wakes it nor counts as activity."""
        return await self._transport.call(Metrics, "GET", f"{self._cell.path}/metrics")

    async def keepalive(self, seconds: int) -> Keepalive:
        """Keep the workspace awake for at least this long. A suspended workspace refuses."""
        exchange = Exchange("POST", "/keepalive", body=checked(KeepaliveRequest, seconds=seconds))
        return parse(Keepalive, await self._cell.send(exchange, wake=False))

    async def wake_hint(self) -> Residency:
        """Start waking a parked workspace ahead of a call. A suspended workspace refuses."""
        return parse(WakeHint, await self._cell.send(Exchange("POST", "/wake-hint"), wake=False)).residency

    async def egress(self) -> EgressView:
        """Return what the workspace may connect to, and what it was recently denied."""
        return await self._transport.call(EgressView, "GET", f"{self._cell.path}/egress")

    async def set_egress(self, mode: str, allow: Sequence[str] = ()) -> EgressView:
        """Replace the network policy at once, and cut the open connections that it denies."""
        exchange = Exchange(
            "PUT", f"{self._cell.path}/egress", body=checked(EgressPolicy, mode=mode, allow=allow)
        )
        return parse(EgressView, await self._transport.send(exchange))

    async def request_host(self, host: str, reason: str, *, wait: float = 0) -> EgressOutcome:
        """Ask for a denied host. Call again while the request is pending: only a call opens the host."""
        body = checked(EgressAsk, host=host, reason=reason)
        exchange = Exchange("POST", f"{self._cell.path}/egress/requests", body=body)

        def is_waiting(outcome: EgressOutcome) -> bool:
            return bool(outcome.request and outcome.request.state == "pending")

        return await wait_for_person(self._transport.send, exchange, EgressOutcome, is_waiting, wait)

    async def secrets(self) -> Binding:
        return await self._transport.call(Binding, "GET", f"{self._cell.path}/secrets")

    async def set_secrets(self, names: Sequence[str]) -> Binding:
        """Replace the workspace's secrets, for the commands that start from now on."""
        exchange = Exchange("PUT", f"{self._cell.path}/secrets", body=checked(BindingRequest, names=names))
        return parse(Binding, await self._transport.send(exchange))

    async def attach(self, volume: str, mount_path: str, *, mode: str = "rw") -> Attachment:
        """Mount a volume. The first volume needs a reboot, so it is refused while processes run."""
        volume_id = (await AsyncVolumes(self._transport).get(volume)).id
        body = checked(AttachRequest, volume_id=volume_id, mount_path=mount_path, mode=mode)
        reply = await self._transport.call(AttachmentReply, "POST", f"{self._cell.path}/volumes", body=body)
        if reply.operation:
            await operations.wait_for(self._transport, reply.operation.id, False, None)
        await self.refresh()
        return reply.attachment

    async def detach(self, volume: str) -> None:
        volume_id = (await AsyncVolumes(self._transport).get(volume)).id
        await self._transport.send(Exchange("DELETE", f"{self._cell.path}/volumes/{volume_id}"))
        await self.refresh()

    async def save_as_template(
        self,
        slug: str,
        *,
        publish: bool = False,
        checkpoint: str | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Unpack[VersionOptions],
    ) -> Build:
        """Queue a template build from the workspace's files. Follow it with the client's `templates.wait`."""
        given = {"auto_publish": publish, "checkpoint_id": checkpoint, "settings": settings, **options}
        body = checked(SaveRequest, template_slug=slug, **given)
        exchange = Exchange("POST", f"{self._cell.path}/save-as-template", body=body, headers=once())
        return parse(SaveReply, await self._transport.send(exchange)).build

    async def operations(self, *, limit: int = 20) -> list[Operation]:
        """Return the workspace's latest operations, newest first."""
        exchange = Exchange("GET", f"{self._cell.path}/operations", {"limit": limit})
        return parse(Page[Operation], await self._transport.send(exchange)).data

    async def agent_sessions(self) -> list[AgentSession]:
        """Return one session for each agent label that has been given a tool token."""
        exchange = Exchange("GET", f"{self._cell.path}/agent-sessions")
        return parse(Page[AgentSession], await self._transport.send(exchange)).data

    def _remember(self, reply: LifecycleReply) -> Operation | None:
        self.view = reply.workspace
        self.operation = reply.operation
        return reply.operation
