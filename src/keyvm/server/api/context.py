"""What routes get: the daemon's services, and who is calling."""

import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Header, Query, Request, Response
from starlette.requests import HTTPConnection

from keyvm.common.errors import KeyvmError, not_for_mode
from keyvm.features.accounts.audit import Trail
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.service import Accounts
from keyvm.features.accounts.tokens import Grant, granted_tools
from keyvm.features.backup.service import BackupService
from keyvm.features.billing.service import Billing
from keyvm.features.builds.service import Builds
from keyvm.features.consent import Consent
from keyvm.features.decisions.service import Decider
from keyvm.features.events.log import EventLog
from keyvm.features.file_first.executions import Executions
from keyvm.features.file_first.revisions import Revisions
from keyvm.features.gc.prune import GarbageCollector
from keyvm.features.ports.exposures import Exposures
from keyvm.features.removals import Removals
from keyvm.features.sandboxes.service import Sandboxes
from keyvm.models.accounts import TokenRequest, ToolToken
from keyvm.models.base import NOTICE_HEADER
from keyvm.models.workspaces import Mode, WorkspaceView
from keyvm.workspaces import refusals
from keyvm.workspaces.assembly import Workspaces
from keyvm.workspaces.controller import Snapshot, WorkspaceController
from keyvm.workspaces.registry import no_workspace
from keyvm.workspaces.requests.clearance import Clearance
from keyvm.workspaces.requests.receipts import Attempt, Mark, Outcome
from keyvm.workspaces.views import workspace_view

_MAX_HOLD_SECONDS = 20

IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=256)]
Limit = Annotated[int, Query(ge=1, le=200)]
IfMatch = Annotated[int | None, Header(ge=0, description="The tree revision that a change expects")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9a-f-]{36}$")]


@dataclass(frozen=True)
class Services:
    accounts: Accounts
    billing: Billing
    workspaces: Workspaces
    exposures: Exposures
    events: EventLog
    sandboxes: Sandboxes
    builds: Builds
    revisions: Revisions
    executions: Executions
    gc: GarbageCollector
    backups: BackupService
    consent: Consent
    removals: Removals
    decider: Decider
    url: str
    public_url: str | None
    exit: Callable[[], object]


def services_of(request: HTTPConnection) -> Services:
    services: Services = request.app.state.services
    return services


def _require_mode(
    request: HTTPConnection, workspace: WorkspaceController, mode: Mode | None
) -> WorkspaceController:
    if mode not in (None, workspace.record.mode):
        raise not_for_mode(workspace.record.mode, request.scope["route"].name)
    return workspace


def _require_tool(held: list[str], tool: str) -> None:
    if tool not in held:
        raise KeyvmError(
            "forbidden",
            f"This credential lacks `{tool}`.",
            hint="Use one that has it.",
            details={"tool": tool},
        )


def _project_credential(request: HTTPConnection) -> Caller | Grant:
    if not isinstance(credential := request.state.credential, Caller | Grant):
        hint = "Use a project key, or name the project in X-Keyvm-Project."
        raise KeyvmError(
            "forbidden", "A session alone opens no project.", reason="project_required", hint=hint
        )
    return credential


def _given_to_agent(request: HTTPConnection) -> dict[str, str] | None:
    """Read the header with which an MCP server says that a model is calling. It only takes rights away."""
    header = request.headers.get("x-keyvm-agent")
    return None if header is None else dict(parse_qsl(header))


def _agent_secrets(request: HTTPConnection, caller: Caller, template: str | None) -> frozenset[str]:
    if template:
        with contextlib.suppress(KeyvmError):
            version = services_of(request).workspaces.catalog.resolve(caller.key.organization_id, template)
            return frozenset(version.settings.secret_inputs)
    return frozenset()


def caller_of(request: HTTPConnection) -> Caller:
    """Return who is calling. For a tool token, that is the key which asked for it."""
    credential = _project_credential(request)
    if isinstance(credential, Grant):
        return services_of(request).accounts.keys.caller(credential.key_id)
    return credential


def clearance_of(request: HTTPConnection) -> Clearance:
    caller = caller_of(request)
    project = services_of(request).accounts.directory.projects[caller.project_id]
    given = _given_to_agent(request)
    return Clearance(
        project,
        caller.actor_id,
        caller.key.host_folders,
        caller.egress_ceiling,
        caller.key.secrets,
        None if given is None else _agent_secrets(request, caller, given.get("template")),
        (given or {}).get("key"),
    )


def _require_clearance(
    clearance: Clearance, workspace: WorkspaceController, *, only_looks: bool = False
) -> None:
    if not clearance.sees(workspace.record):
        raise no_workspace()
    if not only_looks:
        clearance.require_use(workspace.record)


class Control:
    """A request in a project: with its key, or with a session that names it."""

    def __init__(self, request: Request, caller: Caller) -> None:
        self._request = request
        self.caller = caller
        self.project_id = caller.project_id
        self.organization_id = caller.key.organization_id
        self.services = services_of(request)
        self.workspaces = self.services.workspaces
        self.endpoint: str = request.state.origin
        self.trail: Trail = request.state.trail
        self.trail.take_caller(caller)
        self.clearance = clearance_of(request)

    def require_clearance(self, workspace: WorkspaceController) -> None:
        """Check the caller's access. A GET reaches no guest, so seeing the workspace is enough."""
        _require_clearance(self.clearance, workspace, only_looks=self._request.method == "GET")

    async def workspace(self, workspace_id: str, mode: Mode | None = "processful") -> WorkspaceController:
        """Return the workspace, if it has this mode. A route for both modes passes None."""
        workspace = await self.workspaces.registry.get(self.project_id, workspace_id)
        self.trail.target(workspace.id, workspace.record.key)
        self.require_clearance(workspace)
        return _require_mode(self._request, workspace, mode)

    def view(self, workspace: WorkspaceController, snapshot: Snapshot | None = None) -> WorkspaceView:
        computer_use = self.workspaces.desktop.use_of(workspace)
        egress = self.workspaces.egress.policy_of(workspace)
        return workspace_view(
            workspace,
            snapshot or workspace.snapshot(),
            self.workspaces.expiry,
            computer_use,
            egress,
            self.organization_id,
            self.endpoint,
        )

    def note_told(self, outcome: Outcome) -> None:
        """Mark the result's notice as delivered, if this client shows notices."""
        result = outcome.operation and outcome.operation.record.result
        if result and NOTICE_HEADER in self._request.headers:
            outcome.workspace.notices.note_told(result.get("notice"))

    async def token(self, workspace: WorkspaceController, request: TokenRequest) -> ToolToken:
        if self.caller.person_id:
            raise KeyvmError(
                "forbidden", "A session gets no tool tokens.", hint="Call the tools with it, or use a key."
            )
        tools = granted_tools(self.caller, request)
        self.services.billing.limits.spend_token(self.caller, workspace.id)
        if not self.workspaces.desktop.use_of(workspace).enabled:
            tools = [tool for tool in tools if tool != "computer"]
        epoch = workspace.record.epoch
        label = request.agent_label
        return await self.services.accounts.tokens.issue(
            self.caller, workspace.id, epoch, tools, label, self.endpoint
        )

    def require_own_project(self, project_id: str | None) -> None:
        if project_id not in (None, self.caller.project_id):
            raise KeyvmError(
                "forbidden", "This key belongs to another project.", hint="Leave project_id out."
            )

    def require_own_organization(self, organization_id: str | None) -> None:
        if organization_id not in (None, self.organization_id):
            raise KeyvmError("forbidden", "This key belongs to another organization.", hint="See /v1/me.")

    async def mark(self, key: str | None) -> Mark | None:
        attempt = await self._attempt(key)
        return attempt.mark if attempt else None

    def require_tool(self, tool: str) -> None:
        _require_tool(self.caller.key.tool_permissions, tool)

    def require_operator(self, action: str) -> None:
        if not self.caller.is_operator:
            raise KeyvmError(
                "forbidden", f"Only the operator's key may {action}.", hint="Use the key in KEYVM_HOME."
            )

    async def once(self, key: str | None, request: Callable[[Attempt | None], Awaitable[Outcome]]) -> Outcome:
        attempt = await self._attempt(key)
        return await self.workspaces.dispatcher.once(attempt, lambda: request(attempt))

    async def _attempt(self, key: str | None) -> Attempt | None:
        if key is None:
            return None
        sent = f"{self._request.method} {self._request.url.path} ".encode() + await self._request.body()
        return Attempt(self.caller.project_id, key, hashlib.sha256(sent).hexdigest())


async def control_of(request: Request) -> Control:
    if not isinstance(caller := _project_credential(request), Caller):
        raise unauthenticated()
    if not caller.person_id:
        services_of(request).billing.limits.spend_request(caller)
    return Control(request, caller)


async def _hold_seconds(response: Response, prefer: Annotated[str, Header()] = "") -> int:
    asked = re.search(r"\bwait=(\d{1,9})\b", prefer, re.IGNORECASE)
    seconds = min(int(asked[1]), _MAX_HOLD_SECONDS) if asked else 0
    if seconds:
        response.headers["Preference-Applied"] = f"wait={seconds}"
    return seconds


InProject = Annotated[Control, Depends(control_of)]
Hold = Annotated[int, Depends(_hold_seconds)]


async def workspace_for_tool(
    request: HTTPConnection, workspace_id: str, tool: str | None, mode: Mode | None = "processful"
) -> WorkspaceController:
    """Return the workspace of a data-plane call, which takes a tool token or the API key itself."""
    credential = _project_credential(request)
    if isinstance(credential, Grant) and credential.workspace_id != workspace_id:
        raise KeyvmError(
            "forbidden", "This token is for another workspace.", hint="Get one for this workspace."
        )
    workspace = await services_of(request).workspaces.registry.get(credential.project_id, workspace_id)
    if isinstance(credential, Caller) and credential.person_id:
        request.state.trail.take_caller(credential)
        request.state.trail.target(workspace.id, workspace.record.key)
    _require_clearance(clearance_of(request), workspace)
    request.state.workspace = workspace
    if workspace.record.desired_state == "deleted":
        raise refusals.deleted()
    if tool == "computer":
        # A token also lacks this tool while computer use is off, and the refusal should then say that.
        _require_tool(caller_of(request).key.tool_permissions, tool)
        services_of(request).workspaces.desktop.require_on(workspace)
    if tool:
        _require_tool(
            credential.tools if isinstance(credential, Grant) else credential.key.tool_permissions, tool
        )
    if isinstance(credential, Grant) and credential.epoch != workspace.record.epoch:
        raise KeyvmError(
            "stale_epoch", "The workspace was resumed after this token was made.", hint="Get a new one."
        )
    return _require_mode(request, workspace, mode)
