"""Opening a denied host to a workspace, once that is allowed."""

from dataclasses import replace

from keyvm.features.accounts.credentials import require_room
from keyvm.features.approvals.requests import Asker, Requests
from keyvm.features.approvals.views import approval_view
from keyvm.models.approvals import EgressAsk, EgressOutcome
from keyvm.models.egress import MAX_ALLOWED, EgressPolicy
from keyvm.store.records import now
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.requests.clearance import Clearance


def _with_host(policy: EgressPolicy, host: str) -> EgressPolicy:
    if policy.mode == "internet":
        return policy
    require_room(len(policy.allow), MAX_ALLOWED, "allowed hosts in a workspace")
    return EgressPolicy(
        mode="allowlist" if policy.mode == "none" else policy.mode, allow=[*policy.allow, host]
    )


async def open_host(
    requests: Requests,
    egress: Egress,
    asker: Asker,
    clearance: Clearance,
    workspace: WorkspaceController,
    ask: EgressAsk,
    seconds: float,
) -> EgressOutcome:
    workspace.require_living()
    if await egress.admits(workspace, ask.host):
        return EgressOutcome(host=ask.host, allowed=True)
    # No answer lifts a ceiling, so nobody is asked for a host above one.
    clearance.require_network(EgressPolicy(mode="allowlist", allow=[ask.host]))
    summary = f"Connect to {ask.host}: {ask.reason}"
    draft = asker.draft_in(workspace.record, "egress", ask.host, summary)
    request = await requests.ask_once(draft, seconds)
    if request.state == "allowed":
        # The permission ends as it is used, so that it cannot reopen a host that a person has closed again.
        used = replace(request, expires_at=now())
        await egress.change_policy(workspace, lambda policy: _with_host(policy, ask.host), used)
    is_open = await egress.admits(workspace, ask.host)
    return EgressOutcome(host=ask.host, allowed=is_open, request=approval_view(request))
