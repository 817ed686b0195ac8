"""Answers a client's opening requests from a recording, while the server is still loading.

Importing the MCP SDK takes most of a second, so this module uses nothing that is slow to import. The server
gets the same requests once it runs, and its answers become the next recording.
"""

import contextlib
import hashlib
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

from keyvm.common.daemon_socket import socket_address
from keyvm.common.home import Home, cache_folder, settings_folder

_LIST = "tools/list"
_OPENING_METHODS = ("initialize", "server/discover", _LIST)
_LIST_CHANGED = '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n'
_KEPT_RECORDINGS = 256
_ASKING_SECONDS = 0.2


def _features_in_use() -> str | None:
    """Ask the local daemon, if it runs, since its features decide which tools are listed."""
    if sys.platform != "win32":
        home = Home.from_environment()
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as daemon:
            daemon.settimeout(_ASKING_SECONDS)
            with socket_address(home) as address:
                daemon.connect(address)
            key = home.api_key.read_bytes().strip()
            daemon.sendall(b"GET /v1/features HTTP/1.0\r\nHost: -\r\nAuthorization: Bearer %b\r\n\r\n" % key)
            with daemon.makefile("rb") as answer:
                return answer.read().partition(b"\r\n\r\n")[2].decode()
    return None


def _circumstances() -> object:
    """Return all that decides the answers, apart from the requests and the daemon's state."""
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(("KEYVM_", "SHARDFLUX_")))
    files = [Path(__file__)]
    folder = None
    if sys.argv[1:2] == ["shell-mcp"]:
        files += sorted(settings_folder().glob("projects/*.json"))
        folder = os.getcwd()
    return sys.argv[1:], variables, folder, [(path, path.stat().st_mtime_ns) for path in files]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _parse(line: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict) and isinstance(message.get("id"), int | str):
            return message
    return {}


class Opening:
    """The opening ends with the first list of tools, or with the first request that does some work."""

    def __init__(self) -> None:
        self._folder = cache_folder() / "mcp"
        self._features = _features_in_use()
        self._so_far = _digest(_circumstances())
        self._is_over = False
        self._has_handshake = False
        # This maps a request's id to its method, its recording, and the result that it has been given.
        self._pending: dict[int | str, tuple[str, Path, object]] = {}

    def answer_early(self, line: str) -> str | None:
        """Note a message from the client, and return the answer if there is a recording of it."""
        if self._is_over or "method" not in (request := _parse(line)):
            return None
        method = request["method"]
        self._is_over = method == _LIST or method not in _OPENING_METHODS
        if method not in _OPENING_METHODS:
            return None
        self._has_handshake |= method == "initialize"
        self._so_far = _digest((self._so_far, method, request.get("params")))
        recording = self._folder / f"{self._so_far}.json"
        result = self._read(recording)
        self._pending[request["id"]] = method, recording, result
        if result is None:
            return None
        return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) + "\n"

    def pass_on(self, line: str) -> str:
        """Return what the client should get for a message from the server, which may be nothing."""
        if not self._pending or (answer := _parse(line)).get("id") not in self._pending:
            return line
        method, recording, given = self._pending.pop(answer["id"])
        # The server answers with an error if the client leaves first, which says nothing of the recording.
        if (result := answer.get("result", given)) != given:
            self._write(recording, result)
        if given is None:
            return line
        # A client without a handshake is told that the list may not be kept, so it asks again by itself.
        return _LIST_CHANGED if result != given and method == _LIST and self._has_handshake else ""

    def _read(self, recording: Path) -> object:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(recording.read_bytes())
            if self._features in (None, stored["features"]):
                return stored["result"]
        return None

    def _write(self, recording: Path, result: object) -> None:
        # A recording that is lost or cut short only makes the next start slower.
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            recording.write_text(json.dumps({"features": self._features, "result": result}))
            for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-_KEPT_RECORDINGS]:
                old.unlink()
