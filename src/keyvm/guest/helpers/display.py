"""The X server and its window manager, which start when the first program or call wants them."""

import asyncio
import contextlib
import os
import re
import socket
from pathlib import Path

from Xlib import X
from Xlib.display import Display
from Xlib.protocol.event import ClientMessage

from keyvm.protocol.desktop import DISPLAY, VARIABLES
from keyvm.protocol.messages import RefusalError

_DEFAULT_SIZE = (1280, 800)
_START_SECONDS = 60
_BACKGROUND = 0x2F4154
_RESOURCES = b"XTerm*faceName: monospace\nXTerm*faceSize: 11\nXTerm*selectToClipboard: true\n"
# The manager sets each up again for every key that is lent, which with its usual thirty stalls the desktop.
_SHORTCUTS = """<keyboard><keybind key="A-Tab"><action name="NextWindow"/></keybind>
<keybind key="A-F4"><action name="Close"/></keybind></keyboard>"""
# The X server takes our socket as from a service manager, and says on stdout when it is ready.
_LAUNCH = 'LISTEN_PID=$$ LISTEN_FDS=1 exec Xtigervnc "$@" 3<&0 </dev/null'
_OPTIONS = [
    *("-displayfd", "1", "-depth", "24", "-noreset", "-nolisten", "tcp", "-nolisten", "unix", "-s", "0"),
    *("-extension", "GLX", "-rfbport", "-1", "-SecurityTypes", "None", "-AlwaysShared", "-desktop", "keyvm"),
    *("-AcceptSetDesktopSize=0", "-AcceptCutText=0", "-SendCutText=0", "-FrameRate=20"),
]


def crashed() -> RefusalError:
    message = "The desktop's X server crashed or was killed, and its windows are gone."
    return RefusalError("conflict", "desktop_crashed", message, "Call again, which starts an empty one.")


class XServer:
    def __init__(self, folder: str) -> None:
        self.vnc_path = f"{folder}/vnc"
        # This file outlasts a crash of the server, and of this program.
        self._unended = Path(folder, "started")
        self._manager_settings = Path(folder, "openbox.xml")
        self._has_untold_crash = False
        self._starting = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.connection: Display | None = None
        self.started_at = 0.0
        Path(VARIABLES["XENVIRONMENT"]).write_bytes(_RESOURCES)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0/tmp/.X11-unix/X{DISPLAY[1:]}")
        self._listener.listen(128)
        self._await_programs()

    def _spawn(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _await_programs(self) -> None:
        def on_program() -> None:
            asyncio.get_running_loop().remove_reader(self._listener)
            self.forget_crash()
            self._spawn(asyncio.create_task(self._start(_DEFAULT_SIZE)))

        asyncio.get_running_loop().add_reader(self._listener, on_program)

    def _notice_crash(self) -> None:
        if not self.connection and self._unended.exists():
            self._unended.unlink()
            self._has_untold_crash = True

    def forget_crash(self) -> None:
        """Forget a crash, for a caller that asks for a new desktop. A reconnecting viewer does not."""
        self._notice_crash()
        self._has_untold_crash = False

    def report_crash(self) -> None:
        """Raise an error once after a crash, so that no input for the old windows reaches a new desktop."""
        self._notice_crash()
        if self._has_untold_crash:
            self.forget_crash()
            raise crashed()

    async def running(self, size: tuple[int, int] = _DEFAULT_SIZE) -> Display:
        if not self.connection:
            await asyncio.shield(self._spawn(asyncio.create_task(self._start(size))))
        if not self.connection:
            hint = "See `keyvm ws follow KEY helper-desktop` for its output."
            raise RefusalError("conflict", "desktop_failed", "The X server did not start.", hint)
        return self.connection

    async def _start(self, size: tuple[int, int]) -> None:
        async with self._starting:
            if self.connection:
                return
            asyncio.get_running_loop().remove_reader(self._listener)
            self._notice_crash()
            Path(self.vnc_path).unlink(missing_ok=True)
            options = [DISPLAY, "-geometry", f"{size[0]}x{size[1]}", "-rfbunixpath", self.vnc_path, *_OPTIONS]
            server = await asyncio.create_subprocess_exec(
                *("sh", "-c", _LAUNCH, "sh", *options),
                stdin=self._listener.fileno(),
                stdout=asyncio.subprocess.PIPE,
            )
            assert server.stdout
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_START_SECONDS):
                    if await server.stdout.readline():
                        self.connection = await _furnish(Display(DISPLAY), self._manager_settings)
            if self.connection:
                self._unended.touch()
                self.started_at = self._unended.stat().st_mtime
                self._spawn(asyncio.create_task(self._outlive(server)))
            else:
                with contextlib.suppress(ProcessLookupError):
                    server.kill()
                self._turn_programs_away()
                self._await_programs()

    async def _outlive(self, server: asyncio.subprocess.Process) -> None:
        await server.wait()
        self.connection = None
        self._await_programs()

    def _turn_programs_away(self) -> None:
        self._listener.setblocking(False)
        with contextlib.suppress(OSError):
            while True:
                self._listener.accept()[0].close()


async def _furnish(display: Display, settings: Path) -> Display:
    root = display.screen().root
    root.change_attributes(background_pixel=_BACKGROUND)
    root.clear_area()
    display.xfixes_query_version()
    usual = Path("/etc/xdg/openbox/rc.xml").read_text()
    settings.write_text(re.sub("<keyboard>.*</keyboard>", _SHORTCUTS, usual, flags=re.DOTALL))
    # The window manager ends with the server.
    await asyncio.create_subprocess_exec("openbox", "--config-file", settings, env=os.environ | VARIABLES)
    # The manager answers this once it has taken on the windows that were there before it.
    probe = root.create_window(0, 0, 1, 1, 0, 0)
    question = display.get_atom("_NET_REQUEST_FRAME_EXTENTS")
    while not probe.get_full_property(display.get_atom("_NET_FRAME_EXTENTS"), X.AnyPropertyType):
        asking = ClientMessage(window=probe, client_type=question, data=(32, [0] * 5))
        root.send_event(asking, X.SubstructureRedirectMask)
        display.flush()
        await asyncio.sleep(0.05)
    # The program that has started the desktop may have been quicker than the manager.
    early = root.get_full_property(display.get_atom("_NET_CLIENT_LIST"), X.AnyPropertyType)
    for window in early.value if early else ():
        kind = display.get_atom("_NET_ACTIVE_WINDOW")
        from_user = (32, [2, X.CurrentTime, 0, 0, 0])
        root.send_event(
            ClientMessage(window=window, client_type=kind, data=from_user), X.SubstructureRedirectMask
        )
    display.sync()
    return display
