"""The route for choosing between known options."""

from fastapi import APIRouter, Request

from keyvm.models.decisions import DecisionRequest, Decisions
from keyvm.server.api.context import services_of
from keyvm.server.api.disconnects import unless_abandoned
from keyvm.server.api.reach import reach_of

router = APIRouter(prefix="/v1", tags=["decisions"])


@router.post("/decisions")
async def decide(body: DecisionRequest, request: Request) -> Decisions:
    reach = await reach_of(request, body.organization_id, body.project_id)
    decider = services_of(request).decider
    return await unless_abandoned(request, decider.decide(reach.organization_id, reach.project_id, body))
