"""Connections out of a workspace: its policy, its recent denials, and telling its agent about them."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace

from keyvm.common.events import Events
from keyvm.models.egress import Denial, EgressPolicy, EgressView
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.resources.egress import ceilings
from keyvm.resources.egress.authority import Authority
from keyvm.resources.egress.gateway import MAX_STREAMS, Gateway, Uplink
from keyvm.resources.egress.policy import Host, parse_host
from keyvm.resources.egress.refusals import DeniedError, UnreachableError
from keyvm.resources.secrets.catalog import Secrets
from keyvm.store.records import ProjectRecord, Record, WorkspaceRecord, now
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import ConnectionDenied
from keyvm.workspaces.record import Change
from keyvm.workspaces.tasks import Tasks

_MAX_DENIALS = 50
_TOO_MANY = (
    f"A connection was refused because too many are open: a workspace may have {MAX_STREAMS}, "
    "and all together half of the daemon's limit on open files."
)

_Denials = dict[tuple[Host, int | None], Denial]


class Egress:
    def __init__(
        self,
        tasks: Tasks,
        events: Events,
        secrets: Secrets,
        authority: Authority,
        projects: Mapping[str, ProjectRecord],
    ) -> None:
        self._projects = projects
        self._secrets = secrets
        self._tasks = tasks
        self._events = events
        self._uplink = Uplink(authority)
        self._gateways: weakref.WeakKeyDictionary[WorkspaceController, Gateway] = weakref.WeakKeyDictionary()
        self._denials: weakref.WeakKeyDictionary[WorkspaceController, _Denials] = weakref.WeakKeyDictionary()

    def _ceiling_of(self, workspace: WorkspaceController) -> ceilings.Stored | None:
        return self._projects[workspace.record.project_id].egress_ceiling

    def policy_of(self, workspace: WorkspaceController) -> EgressPolicy:
        """Return the policy in force: the workspace's own, as far as its project's ceiling allows.

        Every machine's gateway gets its policy here, whichever way the machine was made.
        """
        return ceilings.narrowed(workspace.principal.record.egress, self._ceiling_of(workspace))

    def _gateway(self, workspace: WorkspaceController) -> Gateway:
        if workspace not in self._gateways:
            # A strong reference would keep the workspace, and so its gateway, for ever.
            principal = weakref.proxy(workspace.principal)
            self._gateways[workspace] = Gateway(
                self._uplink,
                self.policy_of(workspace),
                lambda host, port: self._secrets.replacements(principal.record, host, port),
            )
        return self._gateways[workspace]

    def guest_settings(self, workspace: WorkspaceController) -> methods.NetworkVersions:
        """Return the network's settings, which the agent gets at every wake."""
        return self._gateway(workspace).guest_settings()

    def has_connections(self, workspace: WorkspaceController) -> bool:
        return self._gateway(workspace).is_in_use

    async def next_ssh_agent_connection(self, workspace: WorkspaceController) -> Stream:
        return await self._gateway(workspace).ssh_agents.next_connection()

    def accept(self, workspace: WorkspaceController, stream: Stream) -> None:
        """Serve a stream that the guest has opened."""
        gateway = self._gateway(workspace)
        if gateway.reserve():
            stream.on_read = workspace.activity.count_sent
            self._tasks.spawn(gateway.serve(stream, functools.partial(self._report, workspace)))
        else:
            workspace.notices.add(_TOO_MANY)
            stream.close()

    def on_policy_change(self, workspace: WorkspaceController) -> None:
        """Apply the policy that the workspace's record now has."""
        self._apply_policy(workspace)

    async def on_ceiling_change(self, project_id: str) -> None:
        """Apply the project's new ceiling, and return once the connections that it denies are cut."""
        affected = [one for one in self._gateways if one.record.project_id == project_id]
        await asyncio.shield(asyncio.gather(*map(self._apply_policy, affected)))

    def _apply_policy(self, workspace: WorkspaceController) -> asyncio.Task[None]:
        gateway = self._gateway(workspace)
        gateway.set_policy(self.policy_of(workspace))
        for stand_in in workspace.activity.stand_ins:
            self._apply_policy(stand_in)
        return self._tasks.spawn(gateway.cut_denied())

    async def set_policy(self, workspace: WorkspaceController, policy: EgressPolicy) -> None:
        await self.change_policy(workspace, lambda _: policy)

    async def change_policy(
        self, workspace: WorkspaceController, edit: Callable[[EgressPolicy], EgressPolicy], *others: Record
    ) -> None:
        """Store the edited policy with `others`, and then cut the connections that it denies."""
        cutting: list[asyncio.Task[None]] = []

        def decide(record: WorkspaceRecord) -> Change:
            workspace.require_living()
            edited = replace(record, egress=edit(EgressPolicy.model_validate(record.egress)).model_dump())
            return Change(edited, others, on_stored=lambda: cutting.append(self._apply_policy(workspace)))

        await workspace.commit(decide)
        await asyncio.wait(cutting)

    async def _registries_for(self, mode: str) -> set[Host]:
        return await self._uplink.registries.hosts() if mode == "registries" else set()

    async def admits(self, workspace: WorkspaceController, host: str) -> bool:
        allowed = self._gateway(workspace).allowed
        return allowed.admits(parse_host(host), await self._registries_for(allowed.mode))

    async def view(self, workspace: WorkspaceController) -> EgressView:
        policy = self.policy_of(workspace)
        return EgressView(
            mode=policy.mode,
            allow=policy.allow,
            registries=sorted(map(str, await self._registries_for(policy.mode))),
            ceiling=self._ceiling_of(workspace),
            denials=list(reversed(self._denials.get(workspace, {}).values())),
        )

    def _report(
        self,
        workspace: WorkspaceController,
        host: Host,
        port: int | None,
        failure: DeniedError | UnreachableError,
    ) -> None:
        if isinstance(failure, UnreachableError):
            # The guest's connect() has succeeded by now, so its program sees only a reset.
            workspace.notices.add(f"Could not connect to {host}{f' port {port}' if port else ''}: {failure}.")
            return
        message = failure.explain(workspace.principal.record.key, self._gateway(workspace).allowed.mode)
        if workspace.principal.record.purpose == "scratch" and failure.reason == "not_allowed":
            message = f"The build may not connect to {host}. See build.network, and its key's ceiling."
        only_host = {"mode": "allowlist", "allow": [str(host)]}
        if failure.reason == "not_allowed" and ceilings.excess(only_host, self._ceiling_of(workspace)):
            message = (
                f"Network access to {host} was denied by the project's network ceiling. "
                "An admin can raise that with `keyvm projects ceiling`."
            )
        workspace.notices.add(message)
        denials = self._denials.setdefault(workspace.principal, {})
        earlier = denials.pop((host, port), None)
        count = earlier.count + 1 if earlier else 1
        denials[host, port] = Denial(
            host=str(host), port=port, reason=failure.reason, message=message, count=count, last_at=now()
        )
        self._events.emit(ConnectionDenied(workspace.principal, denials[host, port]))
        if len(denials) > _MAX_DENIALS:
            del denials[next(iter(denials))]
