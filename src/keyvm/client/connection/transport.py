"""Sends requests to the daemon, and retries the failures that can happen to any request.

Those are a failed connection, a brief outage and a plan's limit. A workspace's own refusals are retried in
`cell`, and no caller retries either kind again.
"""

import contextlib
from contextlib import AbstractContextManager
from typing import NamedTuple
from urllib.parse import unquote, urlencode

import anyio
import httpx

from keyvm.client.config import ClientConfig
from keyvm.client.connection.challenge import on_connect
from keyvm.client.connection.routes import Route, local_route, route_to
from keyvm.client.connection.wire import Exchange, M, RefusedError, Sender
from keyvm.client.local_daemon import LocalDaemon
from keyvm.client.tracing import Wait, begin_wait, current_trace
from keyvm.common.errors import KeyvmError
from keyvm.common.version import VERSION
from keyvm.models.accounts import Me
from keyvm.models.base import NOTICE_HEADER, Page

_RESEND_DELAYS = (0, 0.1, 0.5, 1)
_LONGEST_RETRY_AFTER = 5
_TRANSIENT_STATUSES = (429, 502, 503, 504)
# This outlasts the longest held request, which is a wake followed by a wait of 60 s for a command.
_ANSWER_SECONDS = 180
_CONNECT_SECONDS = 10


class Endpoint(NamedTuple):
    route: Route
    http: httpx.AsyncClient
    api_key: str


class _Pools:
    """The connections to each daemon so far. Old pools stay open, as their requests may be under way."""

    def __init__(self, keepalive: bool) -> None:
        self._headers = {"User-Agent": f"keyvm/{VERSION}"} | ({} if keepalive else {"Connection": "close"})
        self._open: dict[object, tuple[Route, httpx.AsyncClient]] = {}
        self.held = contextlib.AsyncExitStack()

    def get(self, name: object, route: AbstractContextManager[Route]) -> tuple[Route, httpx.AsyncClient]:
        if name not in self._open:
            taken = self.held.enter_context(route)
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=300)
            options = taken.http_options(httpx.AsyncHTTPTransport, limits=limits)
            http = httpx.AsyncClient(headers=self._headers, **options)
            self.held.push_async_callback(http.aclose)
            self._open[name] = taken, http
        return self._open[name]


def _is_over_plan_limit(error: RefusedError) -> bool:
    """Tell whether the plan had no room for the request, in which case the daemon did nothing."""
    return error.status == 429 and (
        error.code == "quota_exceeded" or error.details.get("request_started") is False
    )


def _is_brief_outage(error: RefusedError) -> bool:
    # A shortage of memory can last as long as a wake, so `Cell` waits for that instead.
    return (
        error.retryable
        and error.status in _TRANSIENT_STATUSES
        and error.reason != "host_capacity"
        and not _is_over_plan_limit(error)
        and (error.retry_after or 0) <= _LONGEST_RETRY_AFTER
    )


class Transport(Sender):
    def __init__(self, config: ClientConfig, sharing: "Transport | None" = None) -> None:
        self.config = config
        self._daemon = LocalDaemon(config.daemon_env)
        self._endpoint: Endpoint | None = None
        self._me: Me | None = None
        self._finding = anyio.Lock()
        self._pools: _Pools = sharing._pools if sharing else _Pools(config.keepalive)

    async def close(self) -> None:
        await self._pools.held.aclose()

    async def endpoint(self) -> Endpoint:
        if self._endpoint:
            return self._endpoint
        async with self._finding:
            self._endpoint = self._endpoint or await self._find()
            return self._endpoint

    async def _find(self) -> Endpoint:
        url = self.config.api_url
        if address := self._daemon.serving(url) if url else await self._daemon.find_or_start():
            route, http = self._pools.get(address.pid, local_route(self._daemon.home, address))
        else:
            route, http = self._pools.get(url, contextlib.nullcontext(route_to(url or "")))
        return Endpoint(route, http, self.config.api_key or self._daemon.read_key())

    async def send(self, exchange: Exchange, token: str | None = None) -> httpx.Response:
        """Return a successful answer, or raise. Without a `token`, the request carries the API key."""
        give_up_at = min(anyio.current_time() + self.config.wake_timeout, anyio.current_effective_deadline())
        delays = iter(_RESEND_DELAYS)
        queued: Wait | None = None
        if trace := current_trace():
            exchange.headers = exchange.headers | {NOTICE_HEADER: "wanted"}
        while True:
            endpoint = await self.endpoint()
            try:
                response = await self._attempt(exchange, endpoint, token or endpoint.api_key)
                break
            except httpx.TransportError as error:
                # A local daemon may have died, and the next may listen elsewhere.
                self._endpoint = None
                arrived = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                exchange.may_have_arrived |= arrived
                if (delay := next(delays, None)) is None or (arrived and not exchange.repeatable):
                    raise unreachable(endpoint.route.url, error) from error
            except RefusedError as error:
                error.source = "cell" if token and exchange.path.startswith("/v1/workspaces/") else "api"
                pause = error.retry_after or 1
                if _is_over_plan_limit(error) and anyio.current_time() + pause + 1 <= give_up_at:
                    queued = queued or begin_wait("admission", "request")
                    queued.enter(f"queued({error.reason})")
                    await anyio.sleep(pause)
                    continue
                if (delay := next(delays, None)) is None or not (
                    exchange.repeatable and _is_brief_outage(error)
                ):
                    if queued:
                        queued.finish("failed")
                    raise
                delay = error.retry_after or delay
            exchange.resends += 1
            await anyio.sleep(delay)
        if queued:
            queued.finish("succeeded")
        if trace and (notice := response.headers.get(NOTICE_HEADER)):
            trace.notices.append(unquote(notice))
        return response

    async def me(self) -> Me:
        """Describe the key. The answer is cached, since a key's project and organization never change."""
        self._me = self._me or await self.call(Me, "GET", "/v1/me")
        return self._me

    async def every(self, kind: type[M], path: str, **query: object) -> list[M]:
        """Return the items of all of a list's pages."""
        items: list[M] = []
        while True:
            page = await self.call(Page[kind], "GET", path, query | {"limit": 200})  # type: ignore[valid-type]
            items += page.data
            if not page.next_cursor:
                return items
            query["cursor"] = page.next_cursor

    async def _attempt(self, exchange: Exchange, endpoint: Endpoint, credential: str) -> httpx.Response:
        route, http, api_key = endpoint
        if exchange.is_socket:
            from keyvm.client.connection.sockets import open_socket

            address = httpx.URL(route.url + exchange.path, params=exchange.query)
            return await open_socket(route, address, api_key, credential)
        content, headers = exchange.encode()
        if self.config.is_agent:
            given = {"template": self.config.given_template or "", "key": self.config.given_key or ""}
            headers = headers | {"X-Keyvm-Agent": urlencode(given)}
        request = http.build_request(
            exchange.method,
            route.url + exchange.path,
            params=exchange.query,
            content=content,
            timeout=httpx.Timeout(_ANSWER_SECONDS + exchange.waits, connect=_CONNECT_SECONDS),
            headers=headers | {"Authorization": f"Bearer {credential}"},
            extensions=on_connect(route.url, api_key) if route.needs_proof else None,
        )
        response = await http.send(request, stream=True)
        try:
            if exchange.consume and response.is_success:
                await exchange.consume(response)
            else:
                await response.aread()
        finally:
            await response.aclose()
        if not response.is_success:
            raise RefusedError.from_response(response)
        return response


def unreachable(url: str, error: httpx.TransportError) -> KeyvmError:
    return KeyvmError(
        "network_error",
        f"No answer from {url}: {str(error).rstrip('.') or type(error).__name__}.",
        hint="Check that the daemon runs there (`keyvm status`), then try again.",
        retryable=True,
    )
