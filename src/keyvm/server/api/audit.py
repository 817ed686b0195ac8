"""Routes for an organization's audit log."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import AwareDatetime

from keyvm.features.accounts.directory import MANAGERS
from keyvm.models.base import Page
from keyvm.models.teams import AuditEvent
from keyvm.server.api.account import Personal
from keyvm.server.api.context import Cursor, Limit
from keyvm.server.api.replies import page_of
from keyvm.server.api.spreadsheets import BOM, as_csv, download

router = APIRouter(prefix="/v1/organizations/{organization_id}/audit-events", tags=["audit"])
_TYPES = {"ndjson": "application/x-ndjson", "csv": "text/csv"}


async def _filters(
    organization_id: str,
    account: Personal,
    action: Annotated[str, Query(description="How it begins")] = "",
    search: Annotated[str, Query(max_length=200, description="Words of the action, target or actor")] = "",
    actor_type: Literal["user", "api_key"] | None = None,
    actor_id: str | None = None,
    project_id: str | None = None,
    target_id: str | None = None,
    outcome: Literal["success", "denied", "failure"] | None = None,
    since: Annotated[AwareDatetime | None, Query(alias="from")] = None,
    until: Annotated[AwareDatetime | None, Query(alias="to")] = None,
) -> dict[str, Any]:
    account.member(organization_id, MANAGERS)
    equal = {
        "search": search,
        "actor_type": actor_type,
        "actor_id": actor_id,
        "project_id": project_id,
        "target_id": target_id,
        "outcome": outcome,
    }
    given = {name: value for name, value in equal.items() if value}
    return given | {"organization_id": organization_id, "action": action, "since": since, "until": until}


Filters = Annotated[dict[str, Any], Depends(_filters)]


@router.get("", response_model=Page[AuditEvent])
async def list_audit_events(
    filters: Filters, account: Personal, limit: Limit = 50, cursor: Cursor = None
) -> object:
    """List the audit events, newest first."""
    return page_of(await account.accounts.audit.page(cursor, limit + 1, **filters), limit)


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"content": {kind: {} for kind in _TYPES.values()}}},
)
async def export_audit_events(
    filters: Filters, account: Personal, format: Literal["ndjson", "csv"] = "ndjson"
) -> StreamingResponse:
    async def parts() -> AsyncIterator[str]:
        if format == "csv":
            yield BOM + as_csv([AuditEvent.model_fields])
        async for events in account.accounts.audit.pages(**filters):
            if format == "csv":
                yield as_csv(event.model_dump(mode="json").values() for event in events)
            else:
                yield "".join(f"{event.model_dump_json()}\n" for event in events)

    return StreamingResponse(parts(), media_type=_TYPES[format], headers=download(f"audit.{format}"))
