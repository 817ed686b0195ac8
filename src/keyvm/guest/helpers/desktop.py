"""The calls that the desktop's helper serves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from Xlib.error import ConnectionClosedError

from keyvm.guest.helpers import display, screen
from keyvm.guest.helpers.batch import Batch
from keyvm.guest.helpers.calls import Channel, serve
from keyvm.guest.helpers.devices import Devices
from keyvm.protocol import helper_methods
from keyvm.protocol.desktop import DISPLAY
from keyvm.protocol.messages import Message, RefusalError, Request, send

if TYPE_CHECKING:
    from websockets.asyncio.server import Server

_TAKEOVER_SECONDS = 60
_EXIT_SECONDS = 1


class Desktop:
    def __init__(self, folder: str) -> None:
        self._x_server = display.XServer(folder)
        self._devices: Devices | None = None
        self._one_batch = asyncio.Lock()
        self._viewers: dict[bool, Server] = {}
        self._changing_viewers = asyncio.Lock()
        self._controllers = 0
        self._uncontrolled = asyncio.Event()

    @contextlib.asynccontextmanager
    async def _in_use(self) -> AsyncIterator[Devices]:
        self._x_server.report_crash()
        connection = await self._x_server.running()
        try:
            if not self._devices or self._devices.display is not connection:
                self._devices = Devices(connection)
            yield self._devices
        except (ConnectionClosedError, OSError):
            give_up_at = time.monotonic() + _EXIT_SECONDS
            while self._x_server.connection is connection and time.monotonic() < give_up_at:
                await asyncio.sleep(0.01)
            self._x_server.report_crash()
            raise display.crashed() from None

    async def status(self, *_: object) -> Message:
        fields = {"streams": {"view": False in self._viewers, "interactive": True in self._viewers}}
        if connection := self._x_server.connection:
            with contextlib.suppress(ConnectionClosedError):
                width, height = screen.size_of(connection)
                size = {"width": width, "height": height, "started_at": self._x_server.started_at}
                return Message(fields | size | {"running": True, "display": DISPLAY})
        return Message(fields | {"running": False})

    async def start(self, request: Request[helper_methods.ScreenSize], _: Channel) -> Message:
        self._x_server.forget_crash()
        await self._x_server.running((request.fields["width"], request.fields["height"]))
        return await self.status()

    async def act(self, request: Request[helper_methods.Actions], _: Channel) -> Message:
        async with self._one_batch, self._in_use() as devices:
            return await Batch(devices, request.fields, self._is_free).run()

    async def _is_free(self) -> bool:
        """Tell whether nobody had control. If someone had, first wait for them to give it back."""
        if not self._controllers:
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TAKEOVER_SECONDS):
                await self._uncontrolled.wait()
        return False

    async def frames(self, request: Request[helper_methods.Frames], channel: Channel) -> None:
        """Send an empty message, and then a frame for each change of the screen."""
        async with self._in_use() as devices:
            await send(channel, {})
            shown = None
            while True:
                began = time.time()
                frame = screen.grab(devices.display)
                if frame != shown:
                    image = screen.encoded(frame, request.fields)
                    shown = frame
                    await send(channel, image.fields | {"captured_at": began}, image.data)
                await asyncio.sleep(1 / request.fields["max_fps"])

    async def vnc(self, request: Request[helper_methods.Vnc], channel: Channel) -> None:
        """Send an empty message, and then carry VNC's own protocol both ways."""
        from keyvm.guest.helpers.viewer import carry

        await self._x_server.running()
        await send(channel, {})
        with self._controlled(controls := request.fields["control"]):
            await carry(self._x_server, channel.read, channel.write, controls)

    @contextlib.contextmanager
    def _controlled(self, controls: bool) -> Iterator[None]:
        """Hold the agent's actions back meanwhile, if this viewer controls the desktop."""
        self._controllers += controls
        self._uncontrolled.clear()
        try:
            yield
        finally:
            self._controllers -= controls
            if not self._controllers:
                self._uncontrolled.set()

    async def open_viewer(self, request: Request[helper_methods.Viewer], _: Channel) -> Message:
        # Most desktops are never watched, and the library takes long to load.
        from keyvm.guest.helpers.viewer import open_viewer

        await self._x_server.running()
        async with self._changing_viewers:
            if (interactive := request.fields["interactive"]) not in self._viewers:
                try:
                    self._viewers[interactive] = await open_viewer(
                        self._x_server, interactive, self._controlled
                    )
                except OSError as error:
                    hint = "End the program that has the port."
                    raise RefusalError(
                        "conflict", "port_in_use", f"The viewer failed: {error}.", hint
                    ) from None
        return Message({})

    async def close_viewers(self, *_: object) -> Message:
        while self._viewers:
            self._viewers.popitem()[1].close()
        return Message({})


async def main(folder: str) -> None:
    desktop = Desktop(folder)
    await serve(
        f"{folder}/calls",
        helper_methods.STATUS.to(desktop.status),
        helper_methods.START.to(desktop.start),
        helper_methods.ACT.to(desktop.act),
        helper_methods.FRAMES.to(desktop.frames),
        helper_methods.VNC.to(desktop.vnc),
        helper_methods.OPEN_VIEWER.to(desktop.open_viewer),
        helper_methods.CLOSE_VIEWERS.to(desktop.close_viewers),
        two_way=helper_methods.VNC,
    )
