"""The command line's client for requests that need a signed-in person, and its stored sessions."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import anyio
import httpx
from pydantic import Field, ValidationError

from keyvm.client.config import check_url
from keyvm.client.connection.challenge import on_blocking_connect
from keyvm.client.connection.routes import local_route, route_to
from keyvm.client.connection.transport import unreachable
from keyvm.client.connection.wire import M, RefusedError, parse
from keyvm.client.environment import Environment
from keyvm.client.local_daemon import LocalDaemon
from keyvm.client.operations import raise_if_failed
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page, Reply
from keyvm.models.teams import Link, SignedIn
from keyvm.models.workspaces import Operation

_LOCAL = "local"


class SignIn(Reply):
    token: str = Field(repr=False)
    project_id: str | None = None
    # Whether the session was made with the operator's key, and so can be renewed without asking.
    is_automatic: bool = False


class _SignIns(Reply):
    format: Literal[1] = 1
    servers: dict[str, SignIn] = Field(default_factory=dict)


class _Named(Reply):
    id: str


class _Started(Reply):
    operation: Operation | None = None


class _InProject(NamedTuple):
    """This is the path of a route that a signed-in person can use only by naming a project in a header."""

    project_id: str
    path: str


def token_of(link: str) -> str:
    return link.strip().rpartition("token=")[2]


class PersonClient:
    """A client of KEYVM_API_URL, or else of the local daemon, where the operator need not sign in."""

    def __init__(self, env: Mapping[str, str]) -> None:
        settings = Environment(env)
        self._local = LocalDaemon(env)
        self._given_token = settings.text("SESSION_TOKEN")
        url = settings.text("API_URL", "BASE_URL")
        if url:
            check_url(url)
        address = self._local.serving(url) if url else anyio.run(self._local.find_or_start)
        self.url = address.url if address else (url or "").rstrip("/")
        self._server = _LOCAL if address else self.url
        self._operators_key = self._local.read_key() if address else settings.text("API_KEY")
        self._held = contextlib.ExitStack()
        self._route = (
            self._held.enter_context(local_route(self._local.home, address))
            if address
            else route_to(self.url)
        )
        self._http = self._held.enter_context(
            httpx.Client(timeout=60, **self._route.http_options(httpx.HTTPTransport))
        )
        self._file = self._local.home.sign_ins

    def close(self) -> None:
        self._held.close()

    def _read(self) -> _SignIns:
        try:
            return _SignIns.model_validate_json(self._file.read_bytes())
        except FileNotFoundError:
            return _SignIns()
        except ValidationError:
            raise KeyvmError(
                "invalid_configuration", f"{self._file} cannot be read.", hint="Delete it, and sign in again."
            ) from None

    @property
    def sign_in(self) -> SignIn | None:
        return (
            SignIn(token=self._given_token) if self._given_token else self._read().servers.get(self._server)
        )

    def keep(self, sign_in: SignIn | None) -> None:
        if self._given_token:
            raise KeyvmError(
                "invalid_configuration", "A session token is set in the environment.", hint="Unset it first."
            )
        stored = self._read()
        stored.servers.pop(self._server, None)
        stored.servers |= {self._server: sign_in} if sign_in else {}
        self._local.home.create()
        with tempfile.NamedTemporaryFile("w", dir=self._file.parent, delete=False) as draft:
            draft.write(stored.model_dump_json())
        os.replace(draft.name, self._file)

    def _send(
        self, method: str, path: str | _InProject, token: str | None, body: object = None, /, **query: object
    ) -> httpx.Response:
        """Send a request, and return a successful answer whose body has not been read yet."""
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        if isinstance(path, _InProject):
            headers |= {"X-Keyvm-Project": path.project_id, "Prefer": "wait=20"}
            path = path.path
        extensions = None
        if self._route.needs_proof and token:
            extensions = on_blocking_connect(self._route.url, token)
        elif self._route.needs_proof:
            self._require_not_abandoned()
            # Nothing can be checked before a sign-in, so no credential may follow on this connection.
            headers["Connection"] = "close"
        given: dict[str, Any] = {name: value for name, value in query.items() if value is not None}
        request = self._http.build_request(
            method,
            self._route.url + path,
            extensions=extensions,
            params=given,
            headers=headers,
            content=None if body is None else json.dumps(body),
        )
        try:
            response = self._http.send(request, stream=True)
            if response.is_success:
                return response
            response.read()
        except httpx.TransportError as error:
            raise unreachable(self.url, error) from error
        raise RefusedError.from_response(response)

    def _require_not_abandoned(self) -> None:
        if self._local.has_had(self.url):
            raise KeyvmError(
                "network_error",
                f"Your daemon no longer listens at {self.url}.",
                hint="Unset KEYVM_API_URL, or run `keyvm env` again.",
            )

    def enter(self, path: str, body: dict[str, Any], *, is_automatic: bool = False) -> SignedIn:
        """Sign in at one of the routes under /v1/auth, and keep the session."""
        signed_in = _parsed(SignedIn, self._send("POST", f"/v1/auth/{path}", None, body))
        self.keep(SignIn(token=signed_in.session_token, is_automatic=is_automatic))
        return signed_in

    def as_operator(self, model: type[M], path: str, body: object = None) -> M:
        return _parsed(model, self._send("POST", f"/v1/admin/{path}", self._operators_key, body))

    def request(
        self, method: str, path: str | _InProject, body: object = None, /, **query: object
    ) -> httpx.Response:
        if sign_in := self.sign_in:
            try:
                return self._send(method, path, sign_in.token, body, **query)
            except RefusedError as error:
                if error.status != 401 or not sign_in.is_automatic:
                    raise
        if self._server != _LOCAL:
            raise KeyvmError(
                "unauthenticated", f"You are not signed in at {self.url}.", hint="Run `keyvm auth login`."
            )
        link = self.as_operator(Link, "links")
        token = self.enter("links/redeem", {"token": token_of(link.url)}, is_automatic=True).session_token
        return self._send(method, path, token, body, **query)

    def call(
        self, model: type[M], method: str, path: str | _InProject, body: object = None, /, **query: object
    ) -> M:
        return _parsed(model, self.request(method, path, body, **query))

    def every(self, model: type[M], path: str | _InProject, /, **query: object) -> Iterator[M]:
        cursor = None
        while True:
            page = self.call(Page[model], "GET", path, limit=200, cursor=cursor, **query)  # type: ignore[valid-type]
            yield from page.data
            if not (cursor := page.next_cursor):
                return

    def empty_project(self, project_id: str) -> None:
        """Delete a project's workspaces, and then its volumes."""
        at = partial(_InProject, project_id)
        for workspace in list(self.every(_Named, at("/v1/workspaces"), lifetime="any", purpose="any")):
            operation = self.call(_Started, "DELETE", at(f"/v1/workspaces/{workspace.id}")).operation
            while operation and not operation.completed_at:
                operation = self.call(_Started, "GET", at(f"/v1/operations/{operation.id}")).operation
            if operation:
                raise_if_failed(operation)
        volumes = f"/v1/projects/{project_id}/volumes"
        for volume in list(self.every(_Named, at(volumes))):
            self.request("DELETE", at(f"{volumes}/{volume.id}")).close()


def _parsed(model: type[M], response: httpx.Response) -> M:
    with contextlib.closing(response):
        response.read()
    return parse(model, response)
