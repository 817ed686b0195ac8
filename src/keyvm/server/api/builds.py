"""Control-plane routes for uploads and builds."""

from functools import partial
from typing import Annotated
from xml.sax.saxutils import escape

from fastapi import APIRouter, Query, Request, Response

from keyvm.common.errors import KeyvmError
from keyvm.features.builds.job import MAX_LOG_BYTES, Job
from keyvm.models.base import Page
from keyvm.models.templates import (
    Build,
    BuildLog,
    BuildRequest,
    BuildState,
    CheckRequest,
    LogUrl,
    Put,
    RecipeCheck,
    SaveReply,
    SaveRequest,
    Upload,
    UploadReply,
    UploadRequest,
)
from keyvm.server.api.context import Control, Cursor, Hold, IdempotencyKey, InProject, Limit, services_of
from keyvm.server.api.replies import page_of
from keyvm.workspaces.views import operation_view

router = APIRouter(prefix="/v1", tags=["builds"])
_BUILDS = "/organizations/{organization_id}/template-builds"
_LOG_PAGE_BYTES = 256 * 1024
_S3_CODES = {"upload_digest_mismatch": "BadDigest", None: "AccessDenied"}


async def _job(control: Control, organization_id: str, build_id: str) -> Job:
    control.require_own_organization(organization_id)
    return await control.services.builds.get(organization_id, build_id)


@router.post("/template-uploads", responses={201: {"model": UploadReply, "description": "PUT the bytes"}})
@router.post("/organizations/{organization_id}/template-uploads", include_in_schema=False)
async def request_upload(
    body: UploadRequest, control: InProject, response: Response, organization_id: str | None = None
) -> UploadReply:
    control.require_own_organization(organization_id)
    if await control.services.builds.uploads.has(control.organization_id, body):
        return UploadReply(upload=Upload(**body.model_dump(), state="available"))
    claims = body.model_dump() | {"organization_id": control.organization_id}
    response.status_code = 201
    signed = control.services.accounts.tokens.sign_url(control.endpoint, "uploads", claims)
    return UploadReply(upload=Upload(**body.model_dump(), state="pending"), put=Put(**signed.model_dump()))


@router.put("/signed/uploads/{token}", include_in_schema=False)
async def receive_upload(token: str, request: Request) -> Response:
    """Store an upload. Refusals are in S3's XML, for clients that were written for S3."""
    services = services_of(request)
    try:
        claims = services.accounts.tokens.claims_of_url("uploads", token)
        organization_id = claims.pop("organization_id")
        await services.builds.uploads.receive(organization_id, UploadRequest(**claims), request.stream())
    except KeyvmError as error:
        if "application/json" in request.headers.get("accept", ""):
            raise
        code = _S3_CODES.get(error.reason, error.reason)
        message = escape(ascii(str(error))[1:-1])
        return Response(
            f"<Error><Code>{code}</Code><Message>{message}</Message></Error>",
            error.status or 400,
            None,
            "text/xml",
        )
    return Response()


@router.post(_BUILDS, status_code=202)
async def create_build(
    organization_id: str, body: BuildRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> Build:
    control.require_own_organization(organization_id)
    control.require_tool("exec")
    control.trail.target(None, body.template_slug)
    mark = await control.mark(idempotency_key)
    require_images = partial(control.require_operator, "use images")
    return (await control.services.builds.build(control.clearance, body, mark, require_images)).view()


@router.post("/template-checks")
async def check_recipe(body: CheckRequest, control: InProject) -> RecipeCheck:
    """Refuse a recipe as a build would before its first step. Nothing is pulled, built or stored."""
    require_images = partial(control.require_operator, "use images")
    return RecipeCheck(
        steps=control.services.builds.check(control.clearance, body.recipe, require_images).steps
    )


@router.post("/workspaces/{workspace_id}/save-as-template", status_code=202)
async def save_as_template(
    workspace_id: str, body: SaveRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> SaveReply:
    """Build a template from the workspace's files, leaving out /tmp, volumes and host folders."""
    source = await control.workspace(workspace_id)
    mark = await control.mark(idempotency_key)
    control.require_tool("exec")
    control.require_tool("files")
    job = await control.services.builds.save(control.clearance, source, body, mark)
    capture = await control.workspaces.operations.get(job.record.request.get("capture_id", ""))
    return SaveReply(operation=operation_view(capture), build=job.view())


@router.get(_BUILDS, response_model=Page[Build])
async def list_builds(
    organization_id: str,
    control: InProject,
    state: BuildState | None = None,
    template: str | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    """List the builds, newest first."""
    control.require_own_organization(organization_id)
    equal = {"organization_id": organization_id} | ({"slug": template} if template else {})
    jobs = await control.services.builds.page(cursor, limit + 1, state, **equal)
    return page_of([job.view() for job in jobs], limit)


@router.get(_BUILDS + "/{build_id}")
async def get_build(organization_id: str, build_id: str, control: InProject, hold: Hold) -> Build:
    job = await _job(control, organization_id, build_id)
    await job.wait(hold)
    return job.view()


@router.post(_BUILDS + "/{build_id}/cancel")
async def cancel_build(organization_id: str, build_id: str, control: InProject) -> Build:
    job = await _job(control, organization_id, build_id)
    control.trail.target(build_id, f"{job.record.slug}@{job.record.target_version}")
    control.require_own_project(job.record.project_id)
    await control.services.builds.cancel(job)
    return job.view()


@router.get(_BUILDS + "/{build_id}/log")
async def read_build_log(
    organization_id: str,
    build_id: str,
    control: InProject,
    hold: Hold,
    offset: Annotated[int, Query(ge=0, lt=1 << 40)] = 0,
) -> BuildLog:
    """Read the build's log from an offset. With `Prefer: wait`, wait until there is more."""
    job = await _job(control, organization_id, build_id)
    await job.wait(hold, offset)
    data = await job.read(offset, _LOG_PAGE_BYTES)
    return BuildLog(build=job.view(), data=data, next_offset=offset + len(data))


@router.get(_BUILDS + "/{build_id}/log-url")
async def get_build_log_url(organization_id: str, build_id: str, control: InProject) -> LogUrl:
    job = await _job(control, organization_id, build_id)
    claims = {"organization_id": organization_id, "id": build_id}
    return LogUrl(
        **control.services.accounts.tokens.sign_url(control.endpoint, "logs", claims).model_dump(),
        bytes=job.log_size,
    )


@router.get("/signed/logs/{token}", include_in_schema=False)
async def download_build_log(token: str, request: Request) -> Response:
    claims = services_of(request).accounts.tokens.claims_of_url("logs", token)
    job = await services_of(request).builds.get(claims["organization_id"], claims["id"])
    return Response(
        await job.read(0, 2 * MAX_LOG_BYTES),
        headers={"X-Content-Type-Options": "nosniff"},
        media_type="text/plain",
    )
