"""Opening a denied host to a workspace, once that is allowed."""

from datetime import timedelta

from keyvm.accounts.credentials import require_room
from keyvm.approvals.requests import Asker, Requests
from keyvm.approvals.views import approval_view
from keyvm.models.approvals import EgressAsk, EgressOutcome
from keyvm.models.egress import MAX_ALLOWED, EgressPolicy
from keyvm.workspaces import refusals
from keyvm.workspaces.egress import Egress
from keyvm.workspaces.workspace import Workspace


async def open_host(
    requests: Requests, egress: Egress, asker: Asker, workspace: Workspace, ask: EgressAsk, seconds: float
) -> EgressOutcome:
    refusals.require_living(workspace)
    if await egress.admits(workspace, ask.host):
        return EgressOutcome(host=ask.host, allowed=True)
    summary = f"Connect to {ask.host}: {ask.reason}"
    request = await requests.ask_once(asker.draft_in(workspace.record, "egress", ask.host, summary), seconds)
    if is_allowed := request.state == "allowed":
        policy = EgressPolicy.model_validate(workspace.record.egress)
        if policy.mode != "internet":
            require_room(len(policy.allow), MAX_ALLOWED, "allowed hosts in a workspace")
            mode = "allowlist" if policy.mode == "none" else policy.mode
            await egress.set_policy(workspace, EgressPolicy(mode=mode, allow=[*policy.allow, ask.host]))
        # If a person closes the host again, this leave must not reopen it.
        await requests.end_within(request, timedelta())
    return EgressOutcome(host=ask.host, allowed=is_allowed, request=approval_view(request))
