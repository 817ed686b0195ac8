"""People on a server whose sign-up is open, and a thin way to act as them."""

import contextlib
import uuid

import httpx
import httpx2
import mcp
from anyio.from_thread import start_blocking_portal
from harness import Daemon
from mcp.client.streamable_http import streamable_http_client
from mcp_servers.workspaces.driver import Driver

PASSWORD = "correct horse battery"
PLANS = """
default = "unlimited"
add_card_url = "https://billing.test/card"

[plans.small]
concurrent_workspaces = 1

[plans.metered]
allowances = { memory_gib_hours = 0.0005 }
overage_usd = { memory_gib_hours = 1000 }
max_spend_cap_usd = 10000

[plans.budget]
requests_per_minute = 60
tool_tokens_per_hour = 20

[plans.team]
allowances = { cpu_hours = 10 }
seats = { price_usd = 20, min = 1 }
"""


class Server(Daemon):
    """It also deletes the workspaces of everyone who signed up."""

    def __init__(self, home, **env):
        super().__init__(home, **{"KEYVM_SIGNUP": "open"} | env)
        self.home.mkdir(parents=True, exist_ok=True)
        # As Notepad saves it.
        (self.home / "plans.toml").write_text(PLANS, "utf-8-sig", newline="\r\n")
        self.http, self.holders = httpx.Client(timeout=180, trust_env=False), []

    def send(self, method, path, token=None, project=None, headers=None, **options):
        given = {"Authorization": token and f"Bearer {token}", "X-Keyvm-Project": project} | (headers or {})
        return self.http.request(
            method,
            self.url + path,
            headers={name: value for name, value in given.items() if value},
            **options,
        )

    def sign_up(self, **fields):
        body = {"email": f"{uuid.uuid4().hex[:8]}@example.com", "password": PASSWORD} | fields
        return Person(self, succeeded(self.send("POST", "/v1/auth/signup", json=body)))

    def bill(self, person, **state):
        return succeeded(self.api.patch(f"/v1/admin/organizations/{person.organization}/billing", json=state))

    def delete_workspaces(self, keep=()):
        while self.holders:
            with contextlib.closing((holder := self.holders.pop()).api):
                if holder.api.get("/v1/me").is_success:
                    holder.delete_own_workspaces()
        super().delete_workspaces(keep)

    def tear_down(self):
        with contextlib.closing(self.http):
            super().tear_down()


class KeyHolder(Daemon):
    """The server as one project's key sees it."""

    def __init__(self, server, made):
        self.home, self._api, self.secret, self.record = server.home, None, made["secret"], made["api_key"]
        self.env = server.env | {"KEYVM_API_URL": server.url, "KEYVM_API_KEY": self.secret}
        # A limited key may be refused the project's workspaces, so another has to delete them.
        if not self.record.get("egress_ceiling") and self.record.get("secrets") is None:
            server.holders.append(self)

    @property
    def api_key(self):
        return self.secret


class Person:
    def __init__(self, server, signed_in):
        self.server, self.token, self.user = server, signed_in["session_token"], signed_in["user"]
        self.organization = self.json("GET", "/v1/organizations")["data"][0]["id"]
        self.path = f"/v1/organizations/{self.organization}"
        self.project = self.json("GET", f"{self.path}/projects")["data"][0]["id"]
        self.key = signed_in["first_key"] and KeyHolder(server, signed_in["first_key"])

    def send(self, method, path, **options):
        return self.server.send(method, path, self.token, **options)

    def json(self, method, path, **options):
        return succeeded(self.send(method, path, **options))

    def new_key(self, *tools, project=None, name="test", **fields):
        body = {"name": name, "tool_permissions": tools, **fields}
        return KeyHolder(
            self.server, self.json("POST", f"/v1/projects/{project or self.project}/api-keys", json=body)
        )

    def revoke(self, key):
        return self.send("DELETE", f"/v1/projects/{key.record['project_id']}/api-keys/{key.record['id']}")

    def invite(self, role="member", email=None):
        email = email or f"{uuid.uuid4().hex[:8]}@example.com"
        made = self.json("POST", f"{self.path}/invitations", json={"email": email, "role": role})
        return made | {"token": made["url"].partition("#token=")[2]}

    def colleague(self, role="member"):
        invitation = self.invite(role)
        return self.server.sign_up(email=invitation["email"], invitation=invitation["token"])


def succeeded(response):
    assert response.is_success, response.text
    return response.json() if response.content else None


@contextlib.contextmanager
def running(home, **env):
    server = Server(home, **env)
    try:
        yield server.start()
    finally:
        server.tear_down()


@contextlib.contextmanager
def hosted(server, token=None, mode="legacy", auth=None):
    """The official client on /mcp."""

    @contextlib.asynccontextmanager
    async def session():
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with httpx2.AsyncClient(headers=headers, auth=auth, timeout=120, trust_env=False) as http:
            transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
            async with mcp.Client(transport, mode=mode, cache=None) as client:
                yield client

    with start_blocking_portal() as portal:
        managed = portal.wrap_async_context_manager(session())
        client = managed.__enter__()
        try:
            yield Driver(portal, client, None)
        finally:
            managed.__exit__(None, None, None)
