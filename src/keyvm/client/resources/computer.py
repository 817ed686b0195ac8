"""A workspace's desktop. It starts at the first call that needs it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange, checked, parse
from keyvm.client.resources.ports import AsyncPorts
from keyvm.common.errors import KeyvmError
from keyvm.models.computer import (
    ActionsReply,
    ActionsRequest,
    DesktopStatus,
    Picture,
    StartRequest,
    Viewer,
    ViewerLink,
)

_LEAST_LIFE = timedelta(seconds=60)


class AsyncComputer:
    def __init__(self, cell: Cell, ports: AsyncPorts) -> None:
        self._cell = cell
        self._ports = ports
        # Links are cached by their options and by the port's URL, which changes when the port is closed.
        self._links: dict[tuple[object, ...], ViewerLink] = {}

    async def act(
        self,
        actions: Sequence[Mapping[str, object]],
        *,
        screenshot: bool = False,
        settle_ms: int | None = None,
        format: str | None = None,
        quality: int | None = None,
        pixel_predicate: Mapping[str, object] | None = None,
    ) -> ActionsReply:
        """Perform the actions. A failure raises nothing, but skips the rest: check the reply's `ok`."""
        options = {
            "settle_ms": settle_ms,
            "format": format,
            "quality": quality,
            "pixel_predicate": pixel_predicate,
        }
        body = checked(ActionsRequest, actions=actions, screenshot=screenshot, **options)
        waits = ActionsRequest.model_validate(body).longest_seconds
        exchange = Exchange("POST", "/computer/actions", body=body, repeatable=False, waits=waits)
        return parse(ActionsReply, await self._cell.send(exchange))

    async def screenshot(self, *, format: str | None = None, quality: int | None = None) -> Picture:
        picture = (await self.act([], screenshot=True, format=format, quality=quality)).screenshot
        assert picture
        return picture

    async def status(self) -> DesktopStatus:
        return await self._cell.call(DesktopStatus, "GET", "/computer")

    async def start(self, *, width: int | None = None, height: int | None = None) -> DesktopStatus:
        """Start the desktop. A desktop that is already running keeps its size."""
        body = checked(StartRequest, width=width, height=height)
        return await self._cell.call(DesktopStatus, "POST", "/computer", body=body)

    async def stop(self) -> None:
        """Stop the desktop, which closes its windows and ends its live views."""
        await self._cell.send(Exchange("DELETE", "/computer"))

    async def stream(
        self,
        *,
        interactive: bool = False,
        ttl_seconds: int | None = None,
        embed_origins: Sequence[str] | None = None,
        fresh: bool = False,
    ) -> ViewerLink:
        """Return a link to watch the desktop. An equal link is reused while it has a minute left."""
        viewer = await self._cell.call(Viewer, "POST", "/computer/stream", body={"interactive": interactive})
        exposed = await self._ports.expose(viewer.port)
        known = self._links.get(kind := (exposed.url, ttl_seconds, *(embed_origins or ())))
        if known and not fresh and known.expires_at > datetime.now(UTC) + _LEAST_LIFE:
            return known
        try:
            link = await self._ports.link(
                viewer.port, path=viewer.path, ttl_seconds=ttl_seconds, embed_origins=embed_origins
            )
        except KeyvmError:
            if exposed.newly_exposed:
                await self._ports.close(viewer.port)
            raise
        self._links[kind] = ViewerLink(**link.model_dump(), port=viewer.port, interactive=interactive)
        return self._links[kind]

    async def stop_stream(self) -> None:
        """Revoke every link to the desktop, and disconnect the pages that are open."""
        self._links.clear()
        await self._cell.send(Exchange("DELETE", "/computer/stream"))
