"""Who is calling, and the client of /v1 that acts for them."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import hmac
import posixpath
import time
import weakref
from dataclasses import dataclass, replace
from typing import Annotated

from cachetools import LRUCache
from fastapi import Depends, Request
from starlette.datastructures import Headers, QueryParams
from starlette.types import Scope

from keyvm.client import AsyncClient, AsyncWorkspace, ClientConfig
from keyvm.client.connection.cell import Cell
from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home
from keyvm.common.settings import DaemonSettings
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.throttle import Rate
from keyvm.features.sandboxes.service import no_sandbox
from keyvm.models.files import GuestUser
from keyvm.server.api.audit_trail import address_of
from keyvm.server.api.context import Services
from keyvm.server.e2b.hosts import VIA_DOMAIN
from keyvm.store.records import SandboxRecord

_KEPT_CLIENTS = 256
_KEPT_WORKSPACES = 4096
_WRONG_SIGNATURES = Rate(60, 60)


def api_key_in(presented: str) -> str:
    """Return the API key, which may be written as `e2b_` and its bytes in hexadecimal."""
    with contextlib.suppress(ValueError):
        if presented.startswith("e2b_"):
            return bytes.fromhex(presented[4:]).decode()
    return presented


def user_in(headers: Headers, query: QueryParams) -> str | None:
    """Return the user that the SDK names, in the query or as the name of a Basic credential."""
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    try:
        named = base64.b64decode(encoded).decode().partition(":")[0] if scheme.lower() == "basic" else None
    except ValueError:
        raise KeyvmError("bad_request", "The user's name is not Base64.", hint="Leave it out.") from None
    return query.get("username") or named or None


def is_signed_with(token: str, method: str, query: QueryParams) -> bool:
    expiry = query.get("signature_expiration")
    if expiry is not None and not (
        expiry.isascii() and expiry.isdecimal() and int(expiry[:20]) >= time.time()
    ):
        return False
    parts = [query.get("path", ""), "read" if method == "GET" else "write", query.get("username", ""), token]
    digest = hashlib.sha256(":".join([*parts, expiry] if expiry else parts).encode()).digest()
    # An SDK may leave a plus sign unescaped, which then arrives as a space.
    given = query.get("signature", "").replace(" ", "+").encode()
    return hmac.compare_digest(given, b"v1_" + base64.b64encode(digest).rstrip(b"="))


@dataclass(frozen=True)
class Control:
    """A request with an API key."""

    edge: "Edge"
    key_id: str
    project_id: str
    client: AsyncClient

    async def sandbox(self, name: str) -> tuple[SandboxRecord, AsyncWorkspace]:
        """Find a sandbox. Asking /v1 for its workspace applies the key's limits."""
        record = await self.edge.sandboxes.get(name, project_id=self.project_id)
        workspace = await self.client.get_by_id(record.workspace_id)
        if workspace.view.desired_state == "deleted":
            raise no_sandbox()
        return record, workspace


@dataclass(frozen=True)
class Inside:
    """A request with a sandbox's token."""

    edge: "Edge"
    record: SandboxRecord
    workspace: AsyncWorkspace
    user: str | None
    headers: Headers

    @property
    def cell(self) -> Cell:
        return self.workspace._cell

    @property
    def env(self) -> dict[str, str]:
        return self.edge.sandboxes.env_of(self.record)

    async def path(self, given: str) -> str:
        """Make a path start from the home of the user whom the request names."""
        if given.startswith("/") or not self.user:
            return given or "."
        user = await self.cell.call(GuestUser, "GET", "/files/owner", {"name": self.user})
        return posixpath.join(user.home, "" if given == "~" else given.removeprefix("~/"))

    async def require_running(self) -> None:
        """A stream that breaks off must not wake a sandbox that has been paused meanwhile."""
        if (await self.edge.sandboxes.get(self.record.name)).is_paused:
            raise no_sandbox()

    def turn_at_input(self, pid: int) -> asyncio.Lock:
        return self.edge.locks.setdefault((self.record.name, pid), asyncio.Lock())


class Edge:
    def __init__(self, services: Services, settings: DaemonSettings, home: Home) -> None:
        self.services = services
        self.settings = settings
        self.sandboxes = services.sandboxes
        self.uploads = home.staging / "e2b"
        self.api_origin = f"{'https' if settings.ports_domain else 'http'}://api.{services.exposures.domain}"
        self.locks = weakref.WeakValueDictionary[object, asyncio.Lock]()
        self._keys = services.accounts.keys
        self._config = ClientConfig(services.url, self._keys.internal_key("a" * 16), agent_label="e2b")
        # This client sends nothing itself. The callers' clients share its connections.
        self._shared = AsyncClient(self._config)
        self._client_of = functools.lru_cache(_KEPT_CLIENTS)(self._connect)
        # A workspace keeps its tool token, which saves a request in each call.
        self.workspaces = LRUCache[tuple[str, str], AsyncWorkspace](_KEPT_WORKSPACES)

    def _connect(self, key_id: str) -> AsyncClient:
        return self._shared._as(replace(self._config, api_key=self._keys.internal_key(key_id)))

    def control(self, presented: str) -> Control:
        caller = self._keys.authenticate(api_key_in(presented))
        return Control(self, caller.key.key_id, caller.project_id, self._client_of(caller.key.key_id))

    async def _signer_of(self, scope: Scope, query: QueryParams, name: str | None) -> tuple[str, str]:
        """Find whose token has signed a URL. Under E2B_SANDBOX_URL, the URL does not name its sandbox."""
        throttle = self.services.accounts.throttle
        bucket = (("e2b signature", address_of(scope)), _WRONG_SIGNATURES)
        throttle.admit("wrong signatures", bucket)
        for record in await self.sandboxes.find_all(snapshot_of=None, **({"name": name} if name else {})):
            for key_id in filter(self._keys.living, record.key_ids):
                if is_signed_with(
                    self.sandboxes.token("access", record.name, key_id), scope["method"], query
                ):
                    throttle.take(*bucket, -1)
                    return record.name, key_id
        raise unauthenticated()

    async def enter(self, scope: Scope, headers: Headers) -> Inside:
        query = QueryParams(scope["query_string"])
        named = headers.get("e2b-sandbox-id") or headers.get(VIA_DOMAIN) or None
        if token := headers.get("x-access-token"):
            name, key_id = self.sandboxes.verify("access", token)
        elif scope["path"] == "/files" and "signature" in query:
            name, key_id = await self._signer_of(scope, query, named)
            # The signature covers the user in the query, and no other.
            headers = Headers(raw=[one for one in headers.raw if one[0] != b"authorization"])
        elif scope["path"].startswith("/contexts"):
            # The code interpreter's SDK sends only this token here. These routes run none of its code.
            name, key_id = self.sandboxes.verify("traffic", headers.get("e2b-traffic-access-token", ""))
        else:
            raise unauthenticated()
        if named not in (None, name):
            raise unauthenticated()
        record = await self.sandboxes.in_use(name)
        if not (workspace := self.workspaces.get((key_id, record.workspace_id))):
            workspace = await self._client_of(key_id).get_by_id(record.workspace_id)
            self.workspaces[key_id, record.workspace_id] = workspace
        return Inside(self, record, workspace, user_in(headers, query), headers)

    async def close(self) -> None:
        await self._shared.close()


async def _control(request: Request) -> Control:
    control: Control = request.state.control
    return control


async def _inside(request: Request) -> Inside:
    inside: Inside = request.state.inside
    return inside


WithKey = Annotated[Control, Depends(_control)]
InSandbox = Annotated[Inside, Depends(_inside)]
