"""The asynchronous client, which finds and opens workspaces and manages the daemon."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Self, Unpack
from urllib.parse import quote

import anyio

from keyvm.client import operations
from keyvm.client.config import ClientConfig, Overrides
from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, M, checked, parse
from keyvm.client.resources.approvals import AsyncApprovals, AsyncLogins
from keyvm.client.resources.events import AsyncEvents
from keyvm.client.resources.secrets import AsyncSecrets
from keyvm.client.resources.templates import AsyncTemplates
from keyvm.client.resources.volumes import AsyncVolumes
from keyvm.client.workspace import AsyncWorkspace, Size, caps_of
from keyvm.common.errors import KeyvmError
from keyvm.models.accounts import ClientVersions, DaemonStatus, Me, Stopped
from keyvm.models.agent_accounts import AgentAccount, AgentAccounts
from keyvm.models.approvals import Features
from keyvm.models.base import Page, Request
from keyvm.models.decisions import DecisionRequest, Decisions
from keyvm.models.egress import EgressPolicy
from keyvm.models.feedback import FeedbackReceipt, FeedbackRequest
from keyvm.models.mounts import Mount
from keyvm.models.storage import Imported, ImportRequest, Pruned, StorageUse, Written
from keyvm.models.teams import Project
from keyvm.models.usage import Grouping, Seats, UsageReport, UsageSummary
from keyvm.models.workspaces import (
    CancelReply,
    Key,
    OpenRequest,
    Operation,
    ProgressReply,
    SuspendProgress,
    WorkspaceView,
)

_LONGEST_MOVE_SECONDS = 86_400
_LONGEST_DECISION_SECONDS = 100


class _ListQuery(Request):
    key: Key | None = None
    key_prefix: Key | None = None
    state: str | None = None
    labels: str | None = None
    lifetime: str | None = None
    purpose: str | None = None
    include_deleted: bool = False
    limit: int | None = None
    cursor: str | None = None


class AsyncClient:
    """A client of one daemon. Keywords override `config`, which by default comes from the environment.

    Every method raises `KeyvmError` for a refusal or failure.
    """

    def __init__(self, config: ClientConfig | None = None, **overrides: Unpack[Overrides]) -> None:
        config = replace(config, **overrides) if config else ClientConfig.from_env(os.environ, **overrides)
        self._use(Transport(config))

    def _use(self, transport: Transport) -> None:
        self._transport = transport
        self.templates = AsyncTemplates(self._transport)
        self.volumes = AsyncVolumes(self._transport)
        self.secrets = AsyncSecrets(self._transport)
        self.approvals = AsyncApprovals(self._transport)
        self.events = AsyncEvents(self._transport)
        self.logins = AsyncLogins(self._transport)

    def _as(self, config: ClientConfig) -> Self:
        """Return a client with other settings. It shares these connections and need not be closed."""
        other = copy.copy(self)
        other._use(Transport(config, sharing=self._transport))
        return other

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. The workspaces and the daemon keep running."""
        with anyio.CancelScope(shield=True):
            await self._transport.close()

    async def open(
        self,
        key: str,
        *,
        template: str | None = None,
        image: str | None = None,
        mounts: Sequence[Mount | Mapping[str, object]] | None = None,
        replace_mounts: bool = False,
        egress: EgressPolicy | Mapping[str, object] | None = None,
        labels: Mapping[str, str] | None = None,
        idle_policy: str | None = None,
        mode: str | None = None,
        lifetime: str | None = None,
        retention: Mapping[str, int] | None = None,
        like: str | None = None,
        volumes: Mapping[str, str | Mapping[str, str]] | None = None,
        secrets: Sequence[str] | None = None,
        inputs: Mapping[str, str] | None = None,
        computer_use: bool | None = None,
        wait: bool = True,
        timeout: float | None = None,
        **size: Unpack[Size],
    ) -> AsyncWorkspace:
        """Return the key's workspace, running. It is created or resumed if need be, and never reset.

        Size and policies replace an existing workspace's. The image must match or be left out, and so must
        the mounts unless `replace_mounts` is set.
        """
        body = checked(
            OpenRequest,
            key=key,
            template=template,
            image=image,
            mounts=mounts,
            replace_mounts=replace_mounts or None,
            egress=egress,
            labels=labels,
            idle_policy=idle_policy,
            mode=mode,
            lifetime=lifetime,
            retention=retention,
            like=like,
            volumes=volumes,
            secrets=secrets,
            inputs=inputs,
            computer_use=computer_use,
            caps=caps_of(size),
            agent_label=self._transport.config.agent_label,
        )
        exchange = Exchange("POST", "/v1/workspaces/open", body=body)
        reply, _ = await operations.perform(self._transport, "open", exchange, wait=wait, timeout=timeout)
        return AsyncWorkspace._from_reply(self._transport, reply, created=bool(reply.created))

    async def get(self, key: str) -> AsyncWorkspace:
        """Return the key's workspace without creating or waking it."""
        found = await self.list_workspaces(key=key, lifetime="any")
        if not found.data:
            raise KeyvmError(
                "not_found",
                f"There is no workspace with the key {key!r}.",
                reason="workspace_not_found",
                hint="Open the key first.",
            )
        return AsyncWorkspace(self._transport, found.data[-1])

    async def get_by_id(self, workspace_id: str) -> AsyncWorkspace:
        return AsyncWorkspace(self._transport, await operations.read_view(self._transport, workspace_id))

    async def list_workspaces(
        self,
        *,
        key: str | None = None,
        prefix: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
        lifetime: str | None = None,
        purpose: str | None = None,
        include_deleted: bool = False,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[WorkspaceView]:
        """Return one page of workspaces, oldest first. Pass its `next_cursor` to get the next page."""
        query = checked(
            _ListQuery,
            key=key,
            key_prefix=prefix or None,
            state=state,
            labels=json.dumps(dict(labels)) if labels else None,
            lifetime=lifetime,
            purpose=purpose,
            include_deleted=include_deleted,
            limit=limit,
            cursor=cursor,
        )
        return await self._transport.call(Page[WorkspaceView], "GET", "/v1/workspaces", query)

    async def get_operation(self, operation_id: str) -> Operation:
        return await operations.read_operation(self._transport, operation_id)

    async def wait_for_operation(
        self, operation_id: str, *, durable: bool = False, timeout: float | None = None
    ) -> Operation:
        """Wait until the operation has succeeded and, with `durable`, until its saved state is on disk."""
        return await operations.wait_for(self._transport, operation_id, durable, timeout)

    async def suspend_progress(self, operation_id: str) -> SuspendProgress:
        exchange = Exchange("GET", f"/v1/operations/{quote(operation_id, safe='')}/progress")
        return parse(ProgressReply, await self._transport.send(exchange)).progress

    async def cancel_suspend(
        self, operation_id: str, *, wait: bool = True, timeout: float | None = None
    ) -> Operation:
        """Cancel a suspend that is still preparing. With `wait`, return once the workspace runs again."""
        exchange = Exchange("POST", f"/v1/operations/{quote(operation_id, safe='')}/cancel")
        operation = parse(CancelReply, await self._transport.send(exchange)).operation
        return await operations.wait_until_ended(self._transport, operation, timeout) if wait else operation

    async def me(self) -> Me:
        return await self._transport.call(Me, "GET", "/v1/me")

    async def set_egress_ceiling(self, session_token: str, mode: str, allow: Sequence[str] = ()) -> Project:
        """Limit the network of all the project's machines, as an admin. `internet` removes the limit."""
        path = f"/v1/projects/{(await self._transport.me()).api_key.project_id}/egress-ceiling"
        exchange = Exchange("PUT", path, body=checked(EgressPolicy, mode=mode, allow=allow))
        return parse(Project, await self._transport.send(exchange, session_token))

    async def usage_summary(self) -> UsageSummary:
        """Return what the organization has used this month, and what its plan allows."""
        return await self._transport.call(UsageSummary, "GET", "/v1/usage/summary")

    async def usage(
        self,
        *,
        group_by: Grouping = "day",
        label: str | None = None,
        first_day: date | None = None,
        last_day: date | None = None,
    ) -> UsageReport:
        """Return the project's usage, by default for this month. To group by label, name it in `label`."""
        given = {"group_by": group_by, "label": label, "from": first_day, "to": last_day}
        query = {name: str(value) for name, value in given.items() if value is not None}
        return await self._transport.call(UsageReport, "GET", "/v1/usage", query)

    async def seats(self) -> Seats:
        path = f"/v1/organizations/{(await self._transport.me()).api_key.organization_id}/seats"
        return await self._transport.call(Seats, "GET", path)

    async def send_feedback(
        self, message: str, *, category: str = "other", context: Mapping[str, str] | None = None
    ) -> FeedbackReceipt:
        """Send a message to the operator of the server."""
        body = checked(FeedbackRequest, message=message, category=category, context=context)
        return await self._transport.call(FeedbackReceipt, "POST", "/v1/feedback", body=body)

    async def features(self) -> Sequence[str]:
        """Return which of approvals, logins, agent_accounts, desktop and decide the organization uses."""
        return (await self._features()).in_use

    async def _features(self) -> Features:
        return await self._transport.call(Features, "GET", "/v1/features")

    async def agent_accounts(self) -> Sequence[AgentAccount]:
        return (await self._transport.call(AgentAccounts, "GET", "/v1/agent-accounts")).accounts

    async def decide(
        self, input: str, questions: Sequence[Mapping[str, object]], *, cache_seconds: int | None = None
    ) -> Decisions:
        """Have a small model answer questions about `input` by choosing among known options.

        Each question has a `name`, `instructions`, and `choices` with a `value` and a `description`.
        """
        body = checked(DecisionRequest, input=input, questions=questions, cache_seconds=cache_seconds)
        exchange = Exchange(
            "POST", "/v1/decisions", body=body, repeatable=False, waits=_LONGEST_DECISION_SECONDS
        )
        return parse(Decisions, await self._transport.send(exchange))

    async def client_versions(self) -> ClientVersions:
        return await self._transport.call(ClientVersions, "GET", "/v1/client-versions")

    async def daemon_status(self) -> DaemonStatus:
        return await self._transport.call(DaemonStatus, "GET", "/v1/daemon")

    async def storage(self) -> StorageUse:
        return await self._transport.call(StorageUse, "GET", "/v1/storage")

    async def prune(self, *, all: bool = False, dry_run: bool = False) -> Pruned:
        """Remove what nothing needs and, with `all`, the caches that make builds and opens quick."""
        exchange = Exchange("POST", "/v1/storage/prune", body={"all": all, "dry_run": dry_run})
        return parse(Pruned, await self._transport.send(exchange))

    async def export_workspace(self, key: str, path: str | os.PathLike[str]) -> Written:
        """Write a workspace to a new file on the daemon's host. The workspace stays as it is."""
        return await self._move(Written, f"/v1/workspaces/{(await self.get(key)).id}/export", path)

    async def import_workspace(self, path: str | os.PathLike[str], *, key: str | None = None) -> Imported:
        """Import an export as a suspended workspace. Import only what you trust: it has its own QEMU."""
        return await self._move(Imported, "/v1/workspaces/import", path, key=key)

    async def backup(self, path: str | os.PathLike[str]) -> Written:
        """Copy the live home to a new folder on the daemon's host, which can then serve as KEYVM_HOME."""
        return await self._move(Written, "/v1/storage/backup", path)

    async def _move(self, reply: type[M], route: str, path: str | os.PathLike[str], **more: object) -> M:
        body = checked(ImportRequest, path=os.path.abspath(path), **more)
        exchange = Exchange("POST", route, body=body, repeatable=False, waits=_LONGEST_MOVE_SECONDS)
        return parse(reply, await self._transport.send(exchange))

    async def stop_daemon(self) -> list[str]:
        """Suspend every workspace, and return a notice for each that lost its processes. The daemon exits."""
        response = await self._transport.send(Exchange("POST", "/v1/daemon/stop", repeatable=False))
        return parse(Stopped, response).notices if response.content else []
