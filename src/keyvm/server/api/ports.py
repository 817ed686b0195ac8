"""Routes for exposed ports."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from keyvm.features.ports.exposures import Exposure
from keyvm.models.ports import Callback, LinkRequest, Port, PortLink, PortList, PortToken, PortTokenRequest
from keyvm.protocol.desktop import DEVTOOLS_PORT, VIEWER_PORTS
from keyvm.server.api.context import Control, InProject

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/ports", tags=["ports"])
Number = Annotated[int, Path(ge=1, le=65535)]


async def _exposure(control: Control, workspace_id: str, port: int) -> Exposure:
    workspace = await control.workspace(workspace_id)
    if port in (*VIEWER_PORTS.values(), DEVTOOLS_PORT):
        control.require_tool("computer")
    return control.services.exposures.get(workspace, port)


@router.get("")
async def list_ports(workspace_id: str, control: InProject) -> PortList:
    exposures = control.services.exposures
    workspace = await control.workspace(workspace_id)
    return PortList(ports=[exposures.get(workspace, port).view() for port in exposures.ports_of(workspace)])


@router.put("/{port}", responses={201: {"model": Port}})
async def expose_port(workspace_id: str, port: Number, control: InProject, response: Response) -> Port:
    exposed = await control.services.exposures.expose(await control.workspace(workspace_id), port)
    response.status_code = 201 if exposed.newly_exposed else 200
    return exposed


@router.delete("/{port}", status_code=204)
async def close_port(workspace_id: str, port: Number, control: InProject) -> None:
    """Close the port, which ends its tokens, links, callback and open connections for good."""
    await control.services.exposures.close(await control.workspace(workspace_id), port)


@router.post("/{port}/tokens", status_code=201)
async def issue_port_token(
    workspace_id: str, port: Number, control: InProject, body: PortTokenRequest | None = None
) -> PortToken:
    return (await _exposure(control, workspace_id, port)).token(
        (body or PortTokenRequest()).ttl_seconds, control.caller.issuer
    )


@router.post("/{port}/links", status_code=201)
async def issue_link(
    workspace_id: str, port: Number, control: InProject, body: LinkRequest | None = None
) -> PortLink:
    return (await _exposure(control, workspace_id, port)).link(body or LinkRequest(), control.caller.issuer)


@router.post("/{port}/callback", status_code=201)
async def renew_callback(workspace_id: str, port: Number, control: InProject) -> Callback:
    exposure = await _exposure(control, workspace_id, port)
    return await control.services.exposures.renew_callback(exposure, control.caller.issuer)


@router.delete("/{port}/callback", status_code=204)
async def revoke_callback(workspace_id: str, port: Number, control: InProject) -> None:
    await control.services.exposures.revoke_callback(await _exposure(control, workspace_id, port))
