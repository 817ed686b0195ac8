"""The command line's client for what takes a person, and the sessions that it keeps."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import anyio
import httpx
from pydantic import Field, ValidationError

from keyvm.client.config import check_url, is_loopback
from keyvm.client.environment import Environment
from keyvm.client.local_daemon import LocalDaemon
from keyvm.client.transport import unreachable
from keyvm.client.wire import M, RefusedError, parse
from keyvm.errors import KeyvmError
from keyvm.models.base import Page, Reply
from keyvm.models.teams import Link, SignedIn

_LOCAL = "local"


class SignIn(Reply):
    token: str = Field(repr=False)
    project_id: str | None = None
    # It was got with the operator's key, and can be got again.
    is_automatic: bool = False


class _SignIns(Reply):
    format: Literal[1] = 1
    servers: dict[str, SignIn] = Field(default_factory=dict)


def token_of(link: str) -> str:
    return link.strip().rpartition("token=")[2]


class PersonClient:
    """Of the server in KEYVM_API_URL, or else the local daemon, where the operator needs no sign-in."""

    def __init__(self, env: Mapping[str, str]) -> None:
        settings, self._local = Environment(env), LocalDaemon(env)
        self._given_token, url = settings.text("SESSION_TOKEN"), settings.text("API_URL", "BASE_URL")
        address = anyio.run(self._local.find if url else self._local.find_or_start)
        check_url(url := (url or (address.url if address else "")).rstrip("/"))
        self.url, self._server = url, _LOCAL if address and address.url == url else url
        self._operators_key = self._local.read_key() if self._server == _LOCAL else settings.text("API_KEY")
        self._http = httpx.Client(timeout=60, trust_env=not is_loopback(httpx.URL(url).host))
        self._file = self._local.home.sign_ins

    def close(self) -> None:
        self._http.close()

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
        self, method: str, path: str, token: str | None, body: object = None, /, **query: object
    ) -> httpx.Response:
        """The answer is not read yet."""
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        given: dict[str, Any] = {name: value for name, value in query.items() if value is not None}
        request = self._http.build_request(
            method,
            self.url + path,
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

    def enter(self, path: str, body: dict[str, Any], *, is_automatic: bool = False) -> SignedIn:
        """Sign in at one of the routes under /v1/auth, and keep the session."""
        signed_in = _parsed(SignedIn, self._send("POST", f"/v1/auth/{path}", None, body))
        self.keep(SignIn(token=signed_in.session_token, is_automatic=is_automatic))
        return signed_in

    def as_operator(self, model: type[M], path: str, body: object = None) -> M:
        return _parsed(model, self._send("POST", f"/v1/admin/{path}", self._operators_key, body))

    def request(self, method: str, path: str, body: object = None, /, **query: object) -> httpx.Response:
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

    def call(self, model: type[M], method: str, path: str, body: object = None, /, **query: object) -> M:
        return _parsed(model, self.request(method, path, body, **query))

    def every(self, model: type[M], path: str, /, **query: object) -> Iterator[M]:
        cursor = None
        while True:
            page = self.call(Page[model], "GET", path, limit=200, cursor=cursor, **query)  # type: ignore[valid-type]
            yield from page.data
            if not (cursor := page.next_cursor):
                return


def _parsed(model: type[M], response: httpx.Response) -> M:
    with contextlib.closing(response):
        response.read()
    return parse(model, response)
