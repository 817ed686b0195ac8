"""Records as /v1 shows them."""

from keyvm.features.approvals.verdicts import spent_cents
from keyvm.models.approvals import (
    Approval,
    AskedCredential,
    AskedPermission,
    Decision,
    Event,
    NeedsYouItem,
    Policy,
    Rule,
    RuleText,
)
from keyvm.store.consent_records import ActivityRecord, PolicyRecord, RequestRecord
from keyvm.store.records import now


def cents(usd: float) -> int:
    return round(usd * 100)


def decisions_for(request: RequestRecord) -> list[Decision]:
    if request.action == "login":
        return ["create_account", "deny"]
    if request.action == "create_account":
        return ["create_account", "allow_always", "deny"]
    # No rule spends money.
    return ["allow_once", "deny"] if request.amount_cents else ["allow_once", "allow_always", "deny"]


def rule_for(request: RequestRecord) -> RuleText:
    """Return the rule that "Always allow" makes, which covers this request and no other."""
    return RuleText(
        tool=request.action,
        pattern=request.subject or request.summary,
        match="exact",
        login_id=request.login_id,
        username=request.username,
    )


def approval_view(request: RequestRecord) -> Approval:
    is_decided = request.state in ("allowed", "denied")
    return Approval(
        id=request.id,
        kind=request.action,
        summary=request.summary,
        amount_usd=request.amount_cents / 100 or None,
        state=request.state if is_decided or request.expires_at > now() else "expired",
        decided_by=("person" if request.decision else "policy") if is_decided else None,
        text=request.text,
        created_at=request.created_at,
        expires_at=request.expires_at,
    )


def item_view(request: RequestRecord) -> NeedsYouItem:
    item = NeedsYouItem(
        id=request.id,
        kind="credential" if request.action == "login" else "permission",
        ask=request.summary,
        amount_usd=request.amount_cents / 100 or None,
        project_id=request.project_id,
        workspace_key=request.workspace_key,
        requested_by=request.requested_by,
        since=request.created_at,
        expires_at=request.expires_at,
    )
    if item.kind == "credential":
        item.credential = AskedCredential(
            request_id=request.id,
            site=request.subject or "",
            fields=request.fields,
            username=request.username,
        )
    else:
        item.permission = AskedPermission(
            permission_id=request.id,
            tool=request.action,
            detail=request.summary,
            decisions=decisions_for(request),
            rule=rule_for(request),
        )
    return item


def policy_view(policy: PolicyRecord, project_id: str | None = None) -> Policy:
    """Return the policy as /v1 shows it. With a project, leave out what concerns others."""
    return Policy(
        default=policy.default_mode,
        projects={one: mode for one, mode in policy.project_modes.items() if project_id in (None, one)},
        rules=[
            Rule.model_validate(rule)
            for rule in policy.rules
            if not project_id or rule["project_id"] in (None, project_id)
        ],
        spend_limit_usd=None if policy.limit_cents is None else policy.limit_cents / 100,
        spent_usd=spent_cents(policy) / 100,
    )


def event_view(record: ActivityRecord) -> Event:
    return Event.model_validate(vars(record) | {"amount_usd": record.amount_cents / 100 or None})
