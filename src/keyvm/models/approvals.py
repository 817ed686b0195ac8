"""What agents ask of people, and the policy that answers for them."""

import re
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, computed_field, model_validator

from keyvm.models.base import Id, Reply, Request, printable
from keyvm.models.egress import OneHost
from keyvm.models.logins import Credential

Mode = Literal["ask", "routine", "trusted", "autonomous"]
# What an agent says that it wants to do. It is trusted to keep to the answer.
Kind = Literal[
    "routine", "project_work", "deploy", "publish", "push_main", "infrastructure", "credential", "spend"
]
# keyvm does these itself, once they are allowed. `login` asks for a login that is not saved yet.
EnforcedKind = Literal["egress", "sign_in", "create_account"]
Action = Literal[Kind, EnforcedKind, "login"]
Decision = Literal["allow_once", "allow_always", "deny", "create_account"]
Match = Literal["exact", "prefix"]
State = Literal["pending", "allowed", "denied", "expired"]
EventKind = Literal["permission", "sign_in", "account", "credential", "spend", "mode"]

MOST_USD = 1_000_000
MAX_SUMMARY_LENGTH = 500
DAY_SECONDS = 86_400


def _whole_cents(usd: float) -> float:
    if Decimal(str(usd)) * 100 % 1:
        raise ValueError("an amount has at most two decimals")
    return usd


def _reads_as_written(text: str) -> str:
    if re.search("[\u202a-\u202e\u2066-\u2069]", printable(text)):
        raise ValueError("characters that change the direction of text are not allowed")
    return text


Usd = Annotated[float, Field(ge=0, le=MOST_USD, allow_inf_nan=False), AfterValidator(_whole_cents)]
Summary = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_SUMMARY_LENGTH),
    AfterValidator(_reads_as_written),
]


class ApprovalAsk(Request):
    kind: Kind
    summary: Summary
    amount_usd: Usd | None = None
    ttl_seconds: int = Field(DAY_SECONDS, ge=1, le=7 * DAY_SECONDS, description="How long it may wait")

    @model_validator(mode="after")
    def _spending_has_an_amount(self) -> Self:
        if self.kind == "spend" and not self.amount_usd:
            raise ValueError("the kind spend needs amount_usd")
        return self


class EgressAsk(Request):
    host: OneHost
    reason: Summary


class Approval(Reply):
    id: str
    kind: Action
    summary: str
    amount_usd: float | None = None
    state: State
    decided_by: Literal["policy", "person"] | None = None
    text: str | None = Field(None, description="What the person added")
    created_at: datetime
    expires_at: datetime


class EgressOutcome(Reply):
    host: str
    allowed: bool
    request: Approval | None = Field(None, description="Null if the workspace could reach it already")


class RuleText(Reply):
    tool: str
    pattern: str
    match: Match = Field("prefix", description="Whether the pattern is all of a summary, or how it begins")
    login_id: str | None = Field(None, description="The one saved login that it allows")
    username: str | None = Field(None, description="The one account that it allows")

    @computed_field(description="What it allows, for a person to read")  # type: ignore[prop-decorator]
    @property
    def description(self) -> str:
        if not self.pattern:
            return "All"
        if self.tool == "egress":
            return self.pattern
        if self.tool in ("sign_in", "create_account"):
            return f"{self.username or 'Every account'} at {self.pattern}"
        return f"{'Exactly' if self.match == 'exact' else 'Whatever begins with'} “{self.pattern}”"


class AskedPermission(Reply):
    permission_id: str
    tool: str
    detail: str
    decisions: list[Decision]
    rule: RuleText = Field(description="What allow_always adds")


class AskedCredential(Reply):
    request_id: str
    site: str
    fields: list[str]
    username: str | None = None


class NeedsYouItem(Reply):
    id: str
    kind: Literal["permission", "credential"]
    ask: str
    amount_usd: float | None = None
    project_id: str
    workspace_key: str | None = None
    requested_by: str
    since: datetime
    expires_at: datetime
    permission: AskedPermission | None = None
    credential: AskedCredential | None = None


class Answer(Request):
    decision: Decision | None = None
    scope: Literal["project", "everywhere"] | None = Field(None, description="Where allow_always applies")
    text: Summary | None = Field(None, description="A message for the agent")
    credential: Credential | None = Field(None, description="Saves the login that was asked for")
    organization_id: Id | None = None

    @model_validator(mode="after")
    def _is_one_answer(self) -> Self:
        if (self.decision is None) == (self.credential is None):
            raise ValueError("give either decision or credential")
        if self.scope and self.decision != "allow_always":
            raise ValueError("scope goes with allow_always")
        return self


class Answered(Reply):
    answered: Literal[True] = True
    item: NeedsYouItem
    rule_id: str | None = None


class RuleRequest(Request):
    tool: Literal[Kind, EnforcedKind]
    pattern: Annotated[str, Field(max_length=MAX_SUMMARY_LENGTH), AfterValidator(printable)] = Field(
        description="A summary or its beginning; the host or origin for what keyvm enforces; empty for all"
    )
    match: Match | None = Field(None, description="By default a summary is a prefix. A host or site is exact")
    project_id: Id | None = Field(None, description="Null for every project")
    organization_id: Id | None = None
    may_approve: list[Id] | None = Field(None, max_length=1000, description="As for a change of the policy")


class Rule(RuleText):
    id: str
    project_id: str | None
    created_at: datetime


class PolicyChange(Request):
    default: Mode | None = None
    projects: dict[Id, Mode | None] = Field({}, max_length=1000, description="Null follows the default")
    spend_limit_usd: Usd | None = Field(None, description="Null removes the budget; left out, it stays")
    may_approve: list[Id] | None = Field(
        None,
        max_length=1000,
        description="If given, refuse with `would_approve` unless it allows no other waiting request",
    )
    organization_id: Id | None = None


class Policy(Reply):
    default: Mode
    projects: dict[str, Mode]
    rules: list[Rule]
    spend_limit_usd: float | None
    spent_usd: float = Field(description="What agents spent without asking, in this calendar month (UTC)")


class Event(Reply):
    id: str
    kind: EventKind
    summary: str
    outcome: Literal["done", "refused"]
    amount_usd: float | None = None
    project_id: str | None = None
    actor: str
    created_at: datetime


class Features(Reply):
    in_use: list[str] = Field(description="Any of approvals, logins, agent_accounts, desktop and decide")
    lacking: list[str] = Field(
        default_factory=list, description="The abilities that the runtime of new workspaces lacks"
    )
