"""What was used, what a plan allows, and an organization's standing with its operator."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from keyvm.models.base import Reply, Request

Grouping = Literal["day", "project", "workspace", "label"]
WebAddress = Annotated[str, Field(max_length=2048, pattern=r"^https?://\S+$")]
_SeatCount = Annotated[int, Field(ge=0, le=100_000)]
_Cents = Annotated[int, Field(ge=0, le=10**11)]


class Meters(Reply):
    cpu_hours: float = Field(0, description="The host CPU time that machines used")
    memory_gib_hours: float = Field(0, description="The memory that machines held, in use or not")
    resident_gib_hours: float = Field(0, description="The host RAM that machines occupied")
    storage_gib_hours: float = 0
    egress_gib: float = 0


METERS = tuple(Meters.model_fields)


class UsageRow(Meters):
    name: str | None = Field(
        description="The day, project, key or label's value. Null for what lacks the label"
    )
    id: str | None = Field(None, description="The id of the project, workspace or volume")
    project: str | None = Field(None, description="The name of a workspace's or volume's project")


class UsageReport(Reply):
    first_day: date
    last_day: date
    group_by: Grouping
    total: Meters
    data: list[UsageRow]


class Allowance(Reply):
    meter: str
    included: float
    used: float
    cap_state: Literal["ok", "near", "overage", "reached"]


class OverageLine(Reply):
    meter: str
    units: float
    charges_minor: int


class SpendCap(Reply):
    """The limit on overage charges, and the charges so far. Money is in US cents."""

    overage_state: Literal["unavailable", "off", "on", "paused"]
    spend_cap_minor: int | None
    spend_cap_max_minor: int | None
    charges_minor: int
    lines: list[OverageLine]
    projected_cap_date: date | None


class UsageSummary(Reply):
    """The whole organization's usage in this calendar month (UTC)."""

    organization_id: str
    plan_key: str
    period_start: datetime
    period_end: datetime
    meters: Meters
    stored_bytes: int
    allowances: list[Allowance]
    allowance_exhausted: bool
    exhausted_reason: str | None
    spend_cap: SpendCap
    concurrent_workspaces: int | None
    card_required: bool
    add_card_url: str | None
    trial_ends_at: datetime | None


class SpendPolicyRequest(Request):
    overage_enabled: bool = False
    spend_cap_minor: _Cents | None = None


class Trial(Request):
    plan: str = Field(max_length=64)
    ends_at: AwareDatetime


class BillingChange(Request):
    """What the operator's billing system sets. Only the fields that are given change."""

    plan: Annotated[str, Field(max_length=64)] | None = Field(None, description="Null for the default plan")
    trial: Trial | None = None
    card_required: bool | None = Field(None, description="Null for what its plan says")
    add_card_url: WebAddress | None = None
    payment_past_due: bool = False
    seats: _SeatCount = 0


class BillingState(BillingChange, SpendPolicyRequest):
    auto_assign: bool = True
    # The month and its charges at the last change of policy. They stand while overage is off.
    charged_minor: dict[str, int] = Field(default_factory=dict)


class Customer(Reply):
    id: str
    name: str
    created_at: datetime
    deleted_at: datetime | None = None
    owners: list[str]
    billing: BillingState
    usage: UsageSummary


class SeatAssignment(Reply):
    user_id: str
    email: str
    assigned_at: datetime


class Seats(Reply):
    plan_per_seat: bool
    plan_key: str
    seat_plan_key: str | None
    min_seats: int
    purchased: int
    assigned: int
    available: int
    price_usd_per_seat: float | None
    assignments: list[SeatAssignment]
    auto_assign: bool


class SeatsRequest(Request):
    quantity: _SeatCount


class SeatRequest(Request):
    user_id: str = Field(max_length=36)


class AutoAssignRequest(Request):
    enabled: bool
