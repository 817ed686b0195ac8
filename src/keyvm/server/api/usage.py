"""Routes for usage, the spend cap and seats. A project's key may read them; changes take a person."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from keyvm.features.accounts.directory import PAYERS, SEAT_KEEPERS
from keyvm.models.usage import (
    METERS,
    AutoAssignRequest,
    Grouping,
    SeatRequest,
    Seats,
    SeatsRequest,
    SpendCap,
    SpendPolicyRequest,
    UsageReport,
    UsageSummary,
)
from keyvm.server.api.account import Personal, account_of
from keyvm.server.api.context import InProject, Services, control_of, services_of
from keyvm.server.api.spreadsheets import BOM, as_csv, download

router = APIRouter(prefix="/v1", tags=["usage"])
_ORGANIZATION = "/organizations/{organization_id}"
OR_CSV: dict[int | str, dict[str, object]] = {200: {"model": UsageReport, "content": {"text/csv": {}}}}


@dataclass
class _Question:
    group_by: Grouping = "day"
    label: Annotated[str | None, Query(description="Its name, with group_by=label")] = None
    first_day: Annotated[
        date | None, Query(alias="from", description="By default, the first of the month")
    ] = None
    last_day: Annotated[
        date | None, Query(alias="to", description="It is included. By default, today in UTC")
    ] = None
    format: Literal["json", "csv"] = "json"
    project_id: str | None = None

    async def answer(self, services: Services, organization_id: str) -> Response:
        days = self.first_day, self.last_day
        report = await services.billing.report(
            organization_id, self.project_id, self.group_by, self.label, days
        )
        if self.format == "json":
            return Response(report.model_dump_json(), media_type="application/json")
        rows = (
            [row.name, row.id, *(round(getattr(row, meter), 9) for meter in METERS)] for row in report.data
        )
        text = BOM + as_csv([[self.label or self.group_by, "id", *METERS], *rows])
        return Response(text, media_type="text/csv", headers=download("usage.csv"))


Question = Annotated[_Question, Depends()]


@router.get("/usage", responses=OR_CSV)
async def get_project_usage(control: InProject, question: Question) -> Response:
    control.require_own_project(question.project_id)
    question.project_id = control.project_id
    return await question.answer(control.services, control.organization_id)


@router.get("/usage/summary")
async def get_usage_summary(control: InProject, project_id: str | None = None) -> UsageSummary:
    control.require_own_project(project_id)
    return await control.services.billing.summary(control.organization_id)


@router.get(_ORGANIZATION + "/usage", responses=OR_CSV)
async def get_organization_usage(organization_id: str, account: Personal, question: Question) -> Response:
    account.member(organization_id)
    return await question.answer(account.services, organization_id)


@router.get(_ORGANIZATION + "/usage/summary")
async def get_organization_summary(organization_id: str, account: Personal) -> UsageSummary:
    account.member(organization_id)
    return await account.services.billing.summary(organization_id)


@router.get(_ORGANIZATION + "/spend-policy")
async def get_spend_policy(organization_id: str, account: Personal) -> SpendCap:
    account.member(organization_id)
    return account.services.billing.customers.standing(organization_id).spend_cap


@router.put(_ORGANIZATION + "/spend-policy")
async def set_spend_policy(organization_id: str, body: SpendPolicyRequest, account: Personal) -> SpendCap:
    """Change the given fields of the spend policy."""
    account.member(organization_id, PAYERS)
    said = {
        "overage_enabled": f"overage {'on' if body.overage_enabled else 'off'}",
        "spend_cap_minor": "no cap"
        if body.spend_cap_minor is None
        else f"cap ${body.spend_cap_minor / 100:,.2f}",
    }
    account.trail.target(
        None, ", ".join(text for name, text in said.items() if name in body.model_fields_set)
    )
    await account.services.billing.customers.set_spend_policy(organization_id, body)
    return await get_spend_policy(organization_id, account)


@router.get(_ORGANIZATION + "/seats")
async def get_seats(organization_id: str, request: Request) -> Seats:
    if request.state.session:
        (await account_of(request)).member(organization_id)
    else:
        (await control_of(request)).require_own_organization(organization_id)
    return services_of(request).billing.customers.seats(organization_id)


@router.put(_ORGANIZATION + "/seats")
async def set_seats(organization_id: str, body: SeatsRequest, account: Personal) -> Seats:
    account.member(organization_id, PAYERS)
    account.trail.target(None, f"{body.quantity} seats")
    await account.services.billing.customers.buy_seats(organization_id, body.quantity)
    return account.services.billing.customers.seats(organization_id)


@router.put(_ORGANIZATION + "/seats/auto-assign")
async def set_auto_assign(organization_id: str, body: AutoAssignRequest, account: Personal) -> Seats:
    account.member(organization_id, SEAT_KEEPERS)
    account.trail.target(None, "on" if body.enabled else "off")
    await account.services.billing.customers.set_auto_assign(organization_id, body.enabled)
    return account.services.billing.customers.seats(organization_id)


@router.post(_ORGANIZATION + "/seats/assignments")
async def assign_seat(organization_id: str, body: SeatRequest, account: Personal) -> Seats:
    account.member(organization_id, SEAT_KEEPERS)
    account.about(organization_id, body.user_id)
    await account.services.billing.customers.assign(organization_id, body.user_id)
    return account.services.billing.customers.seats(organization_id)


@router.delete(_ORGANIZATION + "/seats/assignments/{user_id}", status_code=204)
async def unassign_seat(organization_id: str, user_id: str, account: Personal) -> None:
    account.member(organization_id, SEAT_KEEPERS)
    account.about(organization_id, user_id)
    await account.services.billing.customers.unassign(organization_id, user_id)
