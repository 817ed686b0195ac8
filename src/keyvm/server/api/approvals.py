"""Routes for asking, answering and the policy. A key asks and reads; the rest takes a person."""

from fastapi import APIRouter, Request

from keyvm.features.accounts.directory import MANAGERS, WORKERS
from keyvm.features.approvals.hosts import open_host
from keyvm.features.approvals.requests import Asker
from keyvm.models.approvals import (
    Answer,
    Answered,
    Approval,
    ApprovalAsk,
    EgressAsk,
    EgressOutcome,
    Event,
    Features,
    NeedsYouItem,
    Policy,
    PolicyChange,
    Rule,
    RuleRequest,
)
from keyvm.models.base import Page
from keyvm.server.api.account import Account, Personal
from keyvm.server.api.context import Cursor, Hold, IdempotencyKey, InProject, Limit, services_of
from keyvm.server.api.reach import Reader, organizations_of, reach_of_person
from keyvm.server.api.replies import page_of

router = APIRouter(prefix="/v1", tags=["approvals"])


def _require_seat(account: Account, organization_id: str) -> None:
    account.services.billing.customers.require_seat(account.member(organization_id))


def _in_words(account: Account, change: PolicyChange) -> str:
    parts = [f"default mode {change.default}"] if change.default else []
    for project in account.directory.projects_of(account.trail.organization_id or ""):
        if project.id in change.projects:
            parts.append(f"mode of {project.name} {change.projects[project.id] or 'as the default'}")
    if "spend_limit_usd" in change.model_fields_set:
        parts.append(
            "no budget" if change.spend_limit_usd is None else f"budget ${change.spend_limit_usd:,.2f}"
        )
    return ", ".join(parts)[:500]


@router.get("/features")
async def list_features(reach: Reader, request: Request) -> Features:
    """List the optional features in use. An MCP server offers the tools of these."""
    services = services_of(request)
    in_use = await services.consent.features(reach.organization_id)
    in_use += ["decide"] * services.decider.has_model
    in_use += ["desktop"] * await services.workspaces.desktop.is_in_use(
        reach.organization_id, reach.project_id
    )
    return Features(in_use=in_use, lacking=services.workspaces.runtimes.lacking_abilities())


@router.post("/approval-requests", status_code=201)
async def request_approval(
    body: ApprovalAsk, control: InProject, hold: Hold, idempotency_key: IdempotencyKey = None
) -> Approval:
    mark = await control.mark(idempotency_key)
    approval = await control.services.consent.requests.ask(Asker.of(control.caller), body, mark, hold)
    control.trail.target(approval.id, approval.summary)
    return approval


@router.get("/approval-requests/{request_id}")
async def get_approval(request_id: str, control: InProject, hold: Hold) -> Approval:
    return await control.services.consent.requests.get(control.project_id, request_id, hold)


@router.post("/workspaces/{workspace_id}/egress/requests")
async def request_host(workspace_id: str, body: EgressAsk, control: InProject, hold: Hold) -> EgressOutcome:
    """Ask for access to a host. Repeat this while pending: the call that finds it allowed opens it."""
    workspace = await control.workspace(workspace_id, None)
    requests = control.services.consent.requests
    asker = Asker.of(control.caller)
    return await open_host(
        requests, control.workspaces.egress, asker, control.clearance, workspace, body, hold
    )


@router.get("/needs-you")
async def list_needs_you(reach: Reader, request: Request) -> Page[NeedsYouItem]:
    requests = services_of(request).consent.requests
    return Page(data=await requests.waiting(reach.organization_id, reach.project_id))


@router.post("/needs-you/{request_id}/answer")
async def answer_request(
    request_id: str, body: Answer, account: Personal, idempotency_key: IdempotencyKey = None
) -> Answered:
    consent = account.services.consent

    async def answer() -> Answered:
        asked = await consent.requests.find_waiting(
            request_id, organizations_of(account, body.organization_id)
        )
        account.trail.target(asked.id, f"{body.decision or 'save a login'}: {asked.summary}")
        account.in_project(asked.project_id, MANAGERS if body.decision == "allow_always" else WORKERS)
        _require_seat(account, asked.organization_id)
        return await consent.answer(asked, account.person, body)

    return await account.once(idempotency_key, answer)


@router.get("/approval-policy")
async def get_approval_policy(reach: Reader, request: Request) -> Policy:
    return await services_of(request).consent.policies.get(reach.organization_id, reach.project_id)


@router.put("/approval-policy")
async def set_approval_policy(body: PolicyChange, account: Personal) -> Policy:
    """Change the given fields of the policy, and answer the waiting requests that it now allows."""
    reach = reach_of_person(account, body.organization_id, None, MANAGERS)
    account.trail.target(None, _in_words(account, body))
    _require_seat(account, reach.organization_id)
    return await account.services.consent.policies.change(reach.organization_id, account.person.email, body)


@router.get("/approval-policy/activity", response_model=Page[Event])
async def list_approval_activity(
    reach: Reader, request: Request, limit: Limit = 50, cursor: Cursor = None
) -> object:
    policies = services_of(request).consent.policies
    found = await policies.activity(reach.organization_id, reach.project_id, cursor, limit + 1)
    return page_of(found, limit)


@router.post("/approval-rules", status_code=201)
async def add_approval_rule(body: RuleRequest, account: Personal) -> Rule:
    reach = reach_of_person(account, body.organization_id, body.project_id, MANAGERS)
    account.trail.target(None, f"{body.tool}: {body.pattern}")
    _require_seat(account, reach.organization_id)
    return await account.services.consent.policies.add_rule(reach.organization_id, account.person.email, body)


@router.delete("/approval-rules/{rule_id}")
async def remove_approval_rule(rule_id: str, account: Personal, organization_id: str | None = None) -> Policy:
    policies = account.services.consent.policies
    holder = await policies.holder_of_rule(rule_id, organizations_of(account, organization_id))
    account.member(holder, MANAGERS)
    for rule in (await policies.get(holder, None)).rules:
        if rule.id == rule_id:
            account.trail.target(rule_id, f"{rule.tool}: {rule.pattern}")
    return await policies.remove_rule(holder, account.person.email, rule_id)
