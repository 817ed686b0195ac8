"""Deciding what a policy allows without a person. This module does no I/O."""

from dataclasses import replace
from datetime import timedelta
from typing import get_args

from keyvm.models.approvals import Action, EventKind, Mode, Rule, RuleText
from keyvm.store.consent_records import ActivityRecord, PolicyRecord, RequestRecord
from keyvm.store.records import now

# One sign-in takes several pages, so its permission lasts a little after its first use.
IN_USE = timedelta(minutes=5)
_MODES: tuple[Mode, ...] = get_args(Mode)
_LEAST_MODE: dict[Action, Mode] = {"routine": "routine", "project_work": "trusted"}
_EVENT_KINDS: dict[Action, EventKind] = {
    "sign_in": "sign_in",
    "create_account": "account",
    "credential": "credential",
}


def spent_cents(policy: PolicyRecord) -> int:
    return policy.spent_cents if policy.month == f"{now():%Y-%m}" else 0


def _mode(policy: PolicyRecord, request: RequestRecord) -> Mode:
    return policy.project_modes.get(request.project_id, policy.default_mode)


def _covers(rule: RuleText, request: RequestRecord) -> bool:
    text = request.subject or request.summary
    return (
        rule.tool == request.action
        and (text == rule.pattern if rule.match == "exact" else text.startswith(rule.pattern))
        and rule.login_id in (None, request.login_id)
        and rule.username in (None, request.username)
    )


def allows(policy: PolicyRecord, request: RequestRecord) -> bool:
    mode = _mode(policy, request)
    if request.action == "login":
        return False
    if request.amount_cents:
        return mode == "autonomous" and spent_cents(policy) + request.amount_cents <= (
            policy.limit_cents or 0
        )
    if _MODES.index(mode) >= _MODES.index(_LEAST_MODE.get(request.action, "autonomous")):
        return True
    rules = map(Rule.model_validate, policy.rules)
    return any(rule.project_id in (None, request.project_id) and _covers(rule, request) for rule in rules)


def _event(request: RequestRecord, outcome: str) -> ActivityRecord:
    return ActivityRecord(
        organization_id=request.organization_id,
        project_id=request.project_id,
        actor=request.requested_by,
        kind="spend" if request.amount_cents else _EVENT_KINDS.get(request.action, "permission"),
        summary=request.summary,
        outcome=outcome,
        amount_cents=request.amount_cents,
    )


def grant(policy: PolicyRecord, request: RequestRecord) -> tuple[PolicyRecord, RequestRecord, ActivityRecord]:
    """Return the charged policy, the allowed request and their event, which are stored together."""
    charged = replace(policy, spent_cents=spent_cents(policy) + request.amount_cents, month=f"{now():%Y-%m}")
    allowed = replace(request, state="allowed", expires_at=now() + IN_USE)
    return charged, allowed, _event(request, "done")


def refusals(policy: PolicyRecord, request: RequestRecord) -> list[ActivityRecord]:
    """Return an event for a request that is not allowed, if only the budget stood in its way."""
    is_over_budget = request.amount_cents and _mode(policy, request) == "autonomous"
    return [_event(request, "refused")] if is_over_budget else []
