"""Holding organizations to their plans: compute, workspaces at once, and API budgets."""

import collections
from collections.abc import Callable

from keyvm.common.errors import KeyvmError, no_such
from keyvm.common.events import Events
from keyvm.features.accounts.directory import Directory
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.features.billing.customers import Customers
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineWoke, WorkStarting
from keyvm.workspaces.operations.base import PASSIVE_KINDS

# These keep one workspace, or one key's burst, from using up the whole organization's tokens.
_WORKSPACES_SHARE = 4
_KEYS_BURST_SHARE = 10


def _is_at_work(workspace: WorkspaceController) -> bool:
    activity = workspace.activity
    if workspace.is_file_first:
        return bool(activity.stand_ins or activity.calls)
    is_starting = bool(activity.starts) or any(one.kind not in PASSIVE_KINDS for one in workspace.operations)
    is_waking = workspace.state == "running" and workspace.is_busy and bool(activity.calls)
    return workspace.residency in ("resident", "restoring") or is_starting or is_waking


class PlanLimits:
    def __init__(
        self, directory: Directory, customers: Customers, events: Events, elsewhere: Callable[[str], int]
    ) -> None:
        """`elsewhere` counts an organization's workspaces that are at work on a cluster's other nodes."""
        self._directory = directory
        self._customers = customers
        self._budgets = Throttle()
        # This has each organization's workspaces that have started, and may still be at work.
        self._started = collections.defaultdict[str, set[WorkspaceController]](set)
        self._elsewhere = elsewhere
        for kind in (WorkStarting, MachineWoke):
            events.subscribe(kind, lambda event: self._note_start(event.workspace))

    def _organization(self, project_id: str) -> str:
        return self._directory.projects[project_id].organization_id

    def _note_start(self, workspace: WorkspaceController) -> None:
        if workspace.record.purpose != "scratch":
            self._started[self._organization(workspace.record.project_id)].add(workspace)

    def at_work(self, organization_id: str) -> set[WorkspaceController]:
        working = self._started[organization_id] = set(filter(_is_at_work, self._started[organization_id]))
        return working

    def counts(self) -> dict[str, int]:
        limited = (
            one for one in list(self._started) if self._customers.standing(one).plan.concurrent_workspaces
        )
        return {one: len(self.at_work(one)) for one in limited}

    def forget_idle(self) -> None:
        for organization_id in list(self._started):
            if not self.at_work(organization_id):
                del self._started[organization_id]

    def require_standing(self, project_id: str) -> None:
        if self._directory.projects[project_id].deleted_at:
            raise no_such("project")
        if refusal := self._customers.standing(self._organization(project_id)).refusal():
            raise refusal

    def require_slots(
        self, project_id: str, count: int = 1, besides: WorkspaceController | None = None
    ) -> None:
        self.require_standing(project_id)
        organization_id = self._organization(project_id)
        if not (most := self._customers.standing(organization_id).plan.concurrent_workspaces):
            return
        message = f"The plan lets {most} workspaces work at once."
        details = {"limit": most}
        if count > most:
            raise KeyvmError("quota_exceeded", message, hint="Start fewer.", details=details, status=403)
        working = self.at_work(organization_id)
        if besides not in working and len(working) + self._elsewhere(organization_id) + count > most:
            raise KeyvmError(
                "quota_exceeded",
                f"{message} Nothing was done.",
                reason="no_working_slot",
                hint="Try again when one has parked, or suspend one.",
                retryable=True,
                details=details | {"retry_after_seconds": 1},
            )

    def require_slot(self, workspace: WorkspaceController) -> None:
        if workspace.record.purpose != "scratch":
            self.require_slots(workspace.record.project_id, besides=workspace)
            self._note_start(workspace)

    def spend_request(self, caller: Caller) -> None:
        organization_id = caller.key.organization_id
        if most := self._customers.standing(organization_id).plan.requests_per_minute:
            self._spend(organization_id, "api_requests", {"organization": (organization_id, Rate(most, 60))})

    def spend_token(self, caller: Caller, workspace_id: str) -> None:
        organization_id = caller.key.organization_id
        if most := self._customers.standing(organization_id).plan.tool_tokens_per_hour:
            buckets = {
                "organization": (organization_id, Rate(most, 3600)),
                "workspace": (workspace_id, Rate(max(1, most // _WORKSPACES_SHARE), 3600)),
                "api_key": (caller.key.id, Rate(max(1, most // _KEYS_BURST_SHARE), 60)),
            }
            self._spend(organization_id, "tool_tokens", buckets)

    def _spend(self, organization_id: str, resource: str, buckets: dict[str, tuple[str, Rate]]) -> None:
        for scope, (name, rate) in buckets.items():
            if seconds := self._budgets.wait_for(name, rate):
                standing = self._customers.standing(organization_id)
                is_request = resource == "api_requests"
                budget = {
                    "resource": resource,
                    "scope": scope,
                    **rate._asdict(),
                    "burst": rate.limit,
                    "workspace_units": 1,
                }
                budget |= {"plan_key": standing.plan_key, "catalog_version": standing.plans.version}
                raise KeyvmError(
                    "rate_limited",
                    f"The {scope.replace('_', ' ')} has used its budget of {resource.replace('_', ' ')}.",
                    reason="api_request_budget" if is_request else "tool_token_budget",
                    hint=f"All its callers share it. Wait {seconds} s.",
                    retryable=True,
                    details={"rate_limit": budget, "retry_after_seconds": seconds}
                    | ({"request_started": False} if is_request else {}),
                )
        for bucket in buckets.values():
            self._budgets.take(*bucket)
