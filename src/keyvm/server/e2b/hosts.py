"""E2B's host names on the listener of ports: `PORT-SANDBOX.DOMAIN`, and `api.DOMAIN`."""

import asyncio
import contextlib
import re
from urllib.parse import unquote, urlsplit

import h11

from keyvm.common.errors import KeyvmError
from keyvm.common.settings import DaemonSettings
from keyvm.features.ports import gate
from keyvm.features.ports.proxy import Peer, forward
from keyvm.features.ports.server import PortServer
from keyvm.features.sandboxes.visitors import needs_no_token
from keyvm.protocol.desktop import DEVTOOLS_PORT, VIEWER_PORTS
from keyvm.server.api.context import Services
from keyvm.server.e2b import PATHS

# This tells the daemon's own listener that a request has come under the domain, and for which sandbox.
VIA_DOMAIN = "x-keyvm-via-domain"
_LABEL = re.compile(r"([1-9][0-9]{0,4})-([a-z2-7]{20})")
# The SDKs expect commands and files on the first, and code cells on the second.
_SERVED_BY_THE_DAEMON = (49983, 49999)
_OF_THE_DESKTOP = (*VIEWER_PORTS.values(), DEVTOOLS_PORT)
_REPLACED = (b"host", b"connection", b"upgrade", b"forwarded", VIA_DOMAIN.encode())
_READ_BYTES = 256 * 1024


class SandboxHosts:
    def __init__(self, services: Services, settings: DaemonSettings, ports: PortServer) -> None:
        self._services = services
        self._settings = settings
        self._ports = ports

    async def serve(self, visitor: Peer, request: h11.Request, address: str) -> None:
        label = gate.header(request, b"host").lower().partition(".")[0]
        named = _LABEL.fullmatch(label)
        if label == "api" or (named and int(named[1]) in _SERVED_BY_THE_DAEMON):
            await self._pass_to_daemon(visitor, request, address, named and named[2])
        elif named and int(named[1]) <= 65_535 and int(named[1]) not in _OF_THE_DESKTOP:
            await self._visit(visitor, request, address, int(named[1]), named[2])
        else:
            raise gate.private()

    async def _visit(self, visitor: Peer, request: h11.Request, address: str, port: int, name: str) -> None:
        sandboxes = self._services.sandboxes
        key_id = None
        if token := gate.header(request, gate.SANDBOX_TOKEN_HEADER):
            opened, key_id = sandboxes.verify("traffic", token)
            if opened != name:
                raise gate.private()
        else:
            found = await sandboxes.find(name=name)
            if not (found and needs_no_token(self._settings, found.is_public, address)):
                hint = f"Send its traffic access token in the header {gate.SANDBOX_TOKEN_HEADER.decode()}."
                raise KeyvmError("forbidden", "This sandbox is private, or does not exist.", hint=hint)
        try:
            record = await sandboxes.in_use(name)
        except KeyvmError as error:
            error.status = 502
            raise
        exposure = self._services.exposures.unlisted(record.workspace_id, port, name)
        await self._ports.visit(exposure, visitor, request, gate.Admitted(request.target, key_id), address)

    async def _pass_to_daemon(
        self, visitor: Peer, request: h11.Request, address: str, name: str | None
    ) -> None:
        if not PATHS.fullmatch(unquote(request.target.decode("latin-1").partition("?")[0])):
            raise gate.private()
        daemon = urlsplit(self._services.url)
        headers = [
            (key, value)
            for key, value in request.headers
            if key not in _REPLACED and not key.startswith(b"x-forwarded-")
        ]
        added = {
            "host": daemon.netloc,
            "connection": "close",
            "x-forwarded-for": address,
            VIA_DOMAIN: name or "",
        }
        headers += [(key.encode(), value.encode()) for key, value in added.items()]
        reader, writer = await asyncio.open_connection(daemon.hostname, daemon.port)

        async def write(data: bytes) -> None:
            # The daemon may refuse a request and close before it has read the body.
            if not writer.is_closing():
                with contextlib.suppress(ConnectionError):
                    writer.write(data)
                    await writer.drain()

        with contextlib.closing(writer):
            passed = h11.Request(method=request.method, target=request.target, headers=headers)
            server = Peer(h11.CLIENT, lambda: reader.read(_READ_BYTES), write)
            await forward(visitor, server, passed, gate.Admitted(request.target, None), lambda: None)
