"""A terminal in a workspace, over /v1."""

import base64
import copy
import uuid

from websockets.sync.client import connect


class Terminal:
    def __init__(self, workspace, **fields):
        self.workspace, self.offset, self.path = workspace, 0, f"/pty/{(name := uuid.uuid4().hex)}"
        self.opened = workspace.json("POST", "/pty", json={"session_id": name, **fields})

    def seen_through(self, workspace):
        """The same terminal in a copy of its workspace."""
        twin = copy.copy(self)
        twin.workspace = workspace
        return twin

    def type(self, text, **options):
        data = base64.b64encode(text.encode()).decode()
        return self.workspace.request("POST", f"{self.path}/input", json={"data": data}, **options)

    def expect(self, text):
        seen = b""
        while text.encode() not in seen:
            read = self.workspace.json(
                "GET", f"{self.path}/read", params={"offset": self.offset, "wait_ms": 30_000}
            )
            data = base64.b64decode(read["data"])
            assert data, seen
            seen, self.offset = seen + data, read["offset"] + len(data)

    def attach(self, query=""):
        daemon = self.workspace.daemon
        url = f"ws{daemon.url[4:]}{self.workspace.path}{self.path}/attach?{query}"
        return connect(url, additional_headers={"Authorization": f"Bearer {daemon.api_key}"}, proxy=None)

    def state(self):
        return self.workspace.json("GET", self.path)
