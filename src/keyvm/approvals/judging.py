"""What a policy allows without a person. No I/O."""

from datetime import timedelta
from typing import get_args

from keyvm.models.approvals import Action, EnforcedKind, EventKind, Mode
from keyvm.store.consent_records import ActivityRecord, PolicyRecord, RequestRecord
from keyvm.store.records import now

# One sign-in takes several pages, so leave for it lasts a little after its first use.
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


def _matches(pattern: str, request: RequestRecord) -> bool:
    if request.action in get_args(EnforcedKind):
        # As a prefix, example.com would also allow example.com.evil.test.
        return pattern in ("", request.subject)
    return request.summary.startswith(pattern)


def allows(policy: PolicyRecord, request: RequestRecord) -> bool:
    mode = _mode(policy, request)
    if request.action == "login":
        return False
    if request.amount_cents:
        return mode == "autonomous" and spent_cents(policy) + request.amount_cents <= (
            policy.limit_cents or 0
        )
    return _MODES.index(mode) >= _MODES.index(_LEAST_MODE.get(request.action, "autonomous")) or any(
        rule["tool"] == request.action
        and rule["project_id"] in (None, request.project_id)
        and _matches(rule["pattern"], request)
        for rule in policy.rules
    )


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


def grant(policy: PolicyRecord, request: RequestRecord) -> ActivityRecord:
    """Changes both records, which are then stored with the event."""
    request.state, request.expires_at = "allowed", now() + IN_USE
    policy.spent_cents, policy.month = spent_cents(policy) + request.amount_cents, f"{now():%Y-%m}"
    return _event(request, "done")


def refusals(policy: PolicyRecord, request: RequestRecord) -> list[ActivityRecord]:
    """Of a request that is not allowed: an event, if only the budget stood in its way."""
    return (
        [_event(request, "refused")]
        if request.amount_cents and _mode(policy, request) == "autonomous"
        else []
    )
