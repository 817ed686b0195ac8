"""Starting the desktop's and the browser's helpers at their first use, and passing calls to them."""

import asyncio
import collections
import contextlib
import os
import shutil
import socket

from keyvm.guest import chromium
from keyvm.guest.commands import Commands
from keyvm.guest.defaults import Defaults
from keyvm.guest.session import Session
from keyvm.protocol import methods
from keyvm.protocol.link import Stream, relay
from keyvm.protocol.messages import Message, RefusalError, Request, encode

_PYTHON = "/usr/bin/python3"
_LIBRARIES = "/usr/lib/python3/dist-packages"
# A helper runs without `site`, so that nothing installed with pip replaces Debian's libraries.
_PROGRAM = """import sys
name, folder, *paths = sys.argv[1:]
sys.path += paths
import asyncio, importlib
asyncio.run(importlib.import_module("keyvm.guest.helpers." + name).main(folder))"""
# Each helper needs these Debian packages, which are recognised by one of their files.
_NEEDS = {
    "browser": {"python3": _PYTHON, "chromium": "/usr/bin/chromium"},
    "desktop": {
        "tigervnc-standalone-server": "/usr/bin/Xtigervnc",
        "openbox": "/usr/bin/openbox",
        "novnc": "/usr/share/novnc",
        "python3-pil": f"{_LIBRARIES}/PIL",
        "python3-xlib": f"{_LIBRARIES}/Xlib",
        "python3-websockets": f"{_LIBRARIES}/websockets",
    },
}


def _folder(name: str) -> str:
    return f"/dev/shm/keyvm-{name}"


def _unavailable(name: str, problem: str, hint: str) -> RefusalError:
    reason = "computer_use_unavailable" if name == "desktop" else "browser_unavailable"
    return RefusalError("conflict", reason, f"The {name} cannot start: {problem}.", hint)


class Helpers:
    def __init__(self, commands: Commands, defaults: Defaults) -> None:
        self._commands = commands
        self._defaults = defaults
        self._sessions: dict[str, Session] = {}
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    def _running(self, name: str) -> Session | None:
        session = self._sessions.get(name)
        return session if session and not session.ended.is_set() else None

    async def start(self, name: str) -> None:
        async with self._locks[name]:
            session = self._running(name) or await self._launch(name)
            while not session.outputs["stdout"].size:
                if session.ended.is_set():
                    said = session.outputs["stderr"].read_end(500)[1].decode(errors="replace").strip()
                    raise _unavailable(name, said or session.describe().get("error", ""), "Call again.")
                session.changed.clear()
                await session.changed.wait()

    async def _launch(self, name: str) -> Session:
        if missing := [package for package, path in _NEEDS[name].items() if not os.path.exists(path)]:
            hint = "Use the template python-node-browser, or install these Debian packages."
            raise _unavailable(name, f"the workspace lacks {' '.join(missing)}", hint)
        chromium.configure()
        user = self._defaults.user
        os.makedirs(_folder(name), 0o700, exist_ok=True)
        os.chown(_folder(name), user.uid, user.gid, follow_symlinks=False)
        arguments = [name, _folder(name), _LIBRARIES, os.path.dirname(os.__file__)]
        argv = [_PYTHON, "-I", "-S", "-X", "utf8", "-c", _PROGRAM, *arguments]
        self._sessions[name] = await self._commands.start_service(
            {"session_id": f"helper-{name}", "argv": argv}
        )
        return self._sessions[name]

    async def _connect(self, name: str) -> socket.socket:
        for _ in range(2):
            await self.start(name)
            with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
                connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect(f"{_folder(name)}/calls")
                unless_connected.pop_all()
                return connection
            # The helper has just died, or its folder has been deleted.
            await self._end(name)
        raise _unavailable(name, "its helper takes no calls", "Call again.")

    async def _end(self, name: str) -> None:
        if session := self._running(name):
            session.stop("canceled", 0)
            await session.ended.wait()

    async def call(self, request: Request[methods.Helper], stream: Stream) -> Message:
        """Pass a request on to its helper, and then relay the bytes of both."""
        fields = request.fields
        if "otherwise" in fields and not self._running(fields["helper"]):
            return Message(fields["otherwise"])
        with await self._connect(fields["helper"]) as connection:
            await asyncio.get_running_loop().sock_sendall(connection, encode(fields))
            with contextlib.closing(stream):
                await relay(stream, connection, stream.read)
        return Message({})

    async def stop(self, request: Request[methods.Helper], _: Stream) -> Message:
        """Stop a helper and all that it has started. This works even if the helper hangs."""
        async with self._locks[name := request.fields["helper"]]:
            await self._end(name)
            shutil.rmtree(_folder(name), ignore_errors=True)
        return Message({})
