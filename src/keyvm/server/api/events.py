"""Routes that watch a project or a workspace. None of them keeps a workspace awake."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from keyvm.models.commands import MAX_WAIT_MS
from keyvm.models.events import EventPage, Metrics
from keyvm.models.files import Watch, WatchChanges, WatchRequest
from keyvm.models.workspaces import Key
from keyvm.server.api.context import Control, Hold, InProject, services_of, workspace_for_tool
from keyvm.server.api.disconnects import unless_abandoned

router = APIRouter(prefix="/v1", tags=["events"])
_STREAM = "text/event-stream"
_HEARTBEAT_SECONDS = 15
_WATCHES = "/workspaces/{workspace_id}/files/watches"
After = Annotated[
    int | None, Query(ge=0, lt=1 << 63, description="Without it, from now on. With 0, all that are kept")
]


async def _visible(control: Control, page: EventPage) -> EventPage:
    """Leave out the events of workspaces that do not exist for this caller."""
    hidden = set()
    for workspace_id in {event.workspace_id for event in page.data if event.workspace_id}:
        record = await control.workspaces.registry.record_of(workspace_id)
        if not record or not control.clearance.sees(record):
            hidden.add(workspace_id)
    return EventPage(data=[one for one in page.data if one.workspace_id not in hidden], cursor=page.cursor)


@router.get("/events", response_model=EventPage, responses={200: {"content": {_STREAM: {}}}})
async def read_events(
    control: InProject,
    request: Request,
    hold: Hold,
    after: After = None,
    key: Annotated[Key | None, Query(description="Only those of the workspaces with this key")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
    last_event_id: Annotated[int | None, Header(ge=0, lt=1 << 63)] = None,
) -> EventPage | Response:
    """Read a page of events, or with `Accept: text/event-stream` follow them as server-sent events."""

    async def read(cursor: int | None, seconds: float) -> EventPage:
        equal = {"workspace_key": key} if key else {}
        page = await control.services.events.read(control.project_id, cursor, limit, seconds, **equal)
        return await _visible(control, page)

    start = after if last_event_id is None else last_event_id
    if _STREAM not in request.headers.get("accept", ""):
        return await read(start, hold)

    async def follow(page: EventPage) -> AsyncIterator[str]:
        while True:
            for event in page.data:
                yield f"id: {event.cursor}\ndata: {event.model_dump_json()}\n\n"
            # An id alone moves a client's cursor, and shows that the connection lives.
            yield f"id: {page.cursor}\n\n"
            page = await read(page.cursor, _HEARTBEAT_SECONDS)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(follow(await read(start, 0)), headers=headers, media_type=_STREAM)


@router.get("/workspaces/{workspace_id}/metrics")
async def read_metrics(workspace_id: str, control: InProject) -> Metrics:
    """Measure the CPU, memory and disk in use. That takes a quarter of a second."""
    workspace = await control.workspace(workspace_id)
    workspace.require_living()
    return await control.workspaces.observation.metrics(workspace)


@router.post(_WATCHES, status_code=201)
async def start_watch(workspace_id: str, body: WatchRequest, request: Request) -> Watch:
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await services_of(request).workspaces.observation.start_watch(workspace, body.path, body.recursive)


@router.get(_WATCHES + "/{watch_id}")
async def read_watch(
    workspace_id: str,
    watch_id: str,
    request: Request,
    after: Annotated[
        int | None, Query(ge=0, lt=1 << 63, description="Without it, the changes that no answer has had yet")
    ] = None,
    wait_ms: Annotated[int, Query(ge=0, le=MAX_WAIT_MS)] = 0,
) -> WatchChanges:
    workspace = await workspace_for_tool(request, workspace_id, "files")
    await request.body()
    observation = services_of(request).workspaces.observation
    return await unless_abandoned(request, observation.read_watch(workspace, watch_id, after, wait_ms))


@router.delete(_WATCHES + "/{watch_id}", status_code=204)
async def stop_watch(workspace_id: str, watch_id: str, request: Request) -> None:
    workspace = await workspace_for_tool(request, workspace_id, "files")
    await services_of(request).workspaces.observation.stop_watch(workspace, watch_id)
