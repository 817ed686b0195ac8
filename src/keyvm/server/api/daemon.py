"""Routes about the daemon and the caller."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError
from keyvm.common.version import VERSION
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.people import person_view
from keyvm.models.accounts import ClientVersion, ClientVersions, DaemonStatus, Health, Me, Stopped
from keyvm.models.proofs import Proof, sign_challenge
from keyvm.models.storage import Pruned, PruneRequest, StorageUse
from keyvm.models.teams import PersonalMe
from keyvm.server.api.account import account_of
from keyvm.server.api.context import InProject, control_of, services_of
from keyvm.workspaces.views import daemon_view

router = APIRouter(prefix="/v1", tags=["daemon"])
metrics_router = APIRouter(tags=["daemon"])
_OLDEST_CLIENT = "0.1.0"


@router.get("/health")
async def health() -> Health:
    return Health()


@router.get("/proof")
async def prove_identity(
    credential: Annotated[
        str, Query(max_length=64, description="A key's id, or the start of a session's hash")
    ],
    nonce: Annotated[str, Query(pattern=r"^[0-9a-f]{32}$")],
    port: Annotated[int, Query(ge=1, le=65535, description="The one that the client has dialled")],
    request: Request,
) -> Proof:
    """Prove that the daemon knows a credential. On plain HTTP, clients ask before they send it."""
    known = services_of(request).accounts.secret_hash_of(credential)
    # Whatever listens on a port that this home has lost is not a tunnel of the user's.
    if not known or port in request.app.state.former_ports:
        raise unauthenticated()
    return Proof(proof=sign_challenge(known, nonce, port))


@router.get("/client-versions")
async def client_versions() -> ClientVersions:
    """List the supported client versions. The daemon knows of none newer than its own."""
    keyvm = ClientVersion(
        package="keyvm",
        ecosystem="pypi",
        latest=VERSION,
        minimum_supported=_OLDEST_CLIENT,
        upgrade_command="git pull",
    )
    return ClientVersions(clients=[keyvm])


@router.get("/me")
async def me(request: Request) -> Me | PersonalMe:
    if not request.state.session:
        return Me(api_key=(await control_of(request)).caller.key)
    account = await account_of(request)
    return PersonalMe(
        user=person_view(account.person), memberships=account.directory.memberships(account.person.id)
    )


@router.get("/daemon")
async def daemon_status(control: InProject) -> DaemonStatus:
    return daemon_view(control.workspaces.runtimes, control.services.url)


@router.post("/daemon/stop", response_model=Stopped, responses={204: {"description": "Nothing was lost"}})
async def stop_daemon(control: InProject) -> object:
    """Suspend every workspace durably, then exit."""
    control.require_operator("stop the daemon")
    report = await control.workspaces.shutdown.suspend_everything()
    control.services.exit()
    if report.failures:
        raise KeyvmError(
            "conflict",
            " ".join(
                ["The daemon stops, but could not save every workspace.", *report.failures, *report.notices]
            ),
            reason="workspaces_not_saved",
            hint="Their machines are left for the next daemon. Remove the cause, and start it.",
        )
    return Stopped(notices=report.notices) if report.notices else Response(status_code=204)


@router.get("/storage")
async def storage_use(control: InProject) -> StorageUse:
    control.require_operator("see what the disk is used for")
    return await control.services.gc.use()


@router.post("/storage/prune")
async def prune(body: PruneRequest, control: InProject) -> Pruned:
    """Remove what nothing needs. It is safe beside running work."""
    control.require_operator("prune")
    return Pruned(removed=await control.services.gc.prune(everything=body.all, dry_run=body.dry_run))


@metrics_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_metrics(control: InProject) -> Response:
    """Return the metrics in Prometheus's text format."""
    control.require_operator("read the metrics")
    await control.workspaces.gauges.update()
    return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)
