"""Getting a request to the daemon, through dropped connections and restarts."""

from typing import NamedTuple
from urllib.parse import quote

import anyio
import httpx

from keyvm.client.config import ClientConfig
from keyvm.client.local_daemon import LocalDaemon
from keyvm.client.tracing import begin_wait
from keyvm.client.wire import Exchange, M, RefusedError, parse
from keyvm.errors import KeyvmError
from keyvm.models.accounts import Me
from keyvm.models.base import Page
from keyvm.version import VERSION

_RESEND_DELAYS = (0, 0.1, 0.5, 1)
_LONGEST_RETRY_AFTER = 5
_TRANSIENT_STATUSES = (429, 502, 503, 504)
# Reads outlast the longest hold, which is a wait of 60 s for a command, after a wake.
_ANSWER_SECONDS, _CONNECT_SECONDS = 180, 10


class Endpoint(NamedTuple):
    url: str
    api_key: str


def _open_http(config: ClientConfig) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers={"User-Agent": f"keyvm/{VERSION}"} | ({} if config.keepalive else {"Connection": "close"}),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=300),
        trust_env=not config.on_loopback,
        # Loading certificates takes longer than many requests, and plain HTTP has no use for them.
        verify=httpx.URL(config.api_url or "").scheme == "https",
    )


def _must_wait_its_turn(error: RefusedError) -> bool:
    """The plan had no room for it, and nothing was done."""
    return error.status == 429 and (
        error.code == "quota_exceeded" or error.details.get("request_started") is False
    )


class Transport:
    def __init__(self, config: ClientConfig, sharing: "Transport | None" = None) -> None:
        self.config = config
        self._daemon = LocalDaemon(config.daemon_env)
        self._endpoint: Endpoint | None = None
        self._me: Me | None = None
        self._finding = anyio.Lock()
        self._http: httpx.AsyncClient = sharing._http if sharing else _open_http(config)

    async def close(self) -> None:
        await self._http.aclose()

    async def endpoint(self) -> Endpoint:
        if self.config.api_url and self.config.api_key:
            return Endpoint(self.config.api_url.rstrip("/"), self.config.api_key)
        if self._endpoint:
            return self._endpoint
        async with self._finding:
            if not self._endpoint:
                address = await self._daemon.find_or_start()
                self._endpoint = Endpoint(address.url, self.config.api_key or self._daemon.read_key())
            return self._endpoint

    async def send(self, exchange: Exchange, token: str | None = None) -> httpx.Response:
        """A successful answer. Without a tool token, the request carries the API key."""
        give_up_at, waiting = anyio.current_time() + self.config.wake_timeout, None
        while True:
            try:
                response = await self._deliver(exchange, token)
            except RefusedError as error:
                pause, deadline = error.retry_after or 1, min(give_up_at, anyio.current_effective_deadline())
                if not _must_wait_its_turn(error) or anyio.current_time() + pause + 1 > deadline:
                    if waiting:
                        waiting.finish("failed")
                    raise
                waiting = waiting or begin_wait("admission", "request")
                waiting.enter(f"queued({error.reason})")
                await anyio.sleep(pause)
            else:
                if waiting:
                    waiting.finish("succeeded")
                return response

    async def _deliver(self, exchange: Exchange, token: str | None) -> httpx.Response:
        delays = iter(_RESEND_DELAYS)
        while True:
            endpoint, delay = await self.endpoint(), next(delays, None)
            try:
                return await self._attempt(exchange, endpoint.url, token or endpoint.api_key)
            except httpx.TransportError as error:
                # A local daemon may have died, and the next may listen elsewhere.
                self._endpoint = None
                arrived = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                exchange.may_have_arrived |= arrived
                if delay is None or (arrived and not exchange.repeatable):
                    raise unreachable(endpoint.url, error) from error
            except RefusedError as error:
                error.source = "cell" if token and exchange.path.startswith("/v1/workspaces/") else "api"
                # The wait for memory is as long as that for a wake, so it is left to the caller.
                transient = (
                    error.retryable
                    and error.status in _TRANSIENT_STATUSES
                    and error.reason != "host_capacity"
                    and not _must_wait_its_turn(error)
                    and (error.retry_after or 0) <= _LONGEST_RETRY_AFTER
                )
                if delay is None or not transient or not exchange.repeatable:
                    raise
                delay = error.retry_after or delay
            exchange.resends += 1
            await anyio.sleep(delay)

    async def me(self) -> Me:
        """A key's project and organization never change."""
        self._me = self._me or parse(Me, await self.send(Exchange("GET", "/v1/me")))
        return self._me

    async def every(self, kind: type[M], path: str, **query: object) -> list[M]:
        """The items of all of a list's pages."""
        items: list[M] = []
        while True:
            page = parse(Page[kind], await self.send(Exchange("GET", path, query | {"limit": 200})))  # type: ignore[valid-type]
            items += page.data
            if not page.next_cursor:
                return items
            query["cursor"] = page.next_cursor

    async def _attempt(self, exchange: Exchange, url: str, credential: str) -> httpx.Response:
        if exchange.is_socket:
            from keyvm.client.sockets import open_socket

            address = httpx.URL(url + exchange.path, params=exchange.query)
            return await open_socket(address, credential, uses_proxy=not self.config.on_loopback)
        content, headers = exchange.encode()
        if self.config.is_agent:
            headers = headers | {"X-Keyvm-Agent": f"template={quote(self.config.given_template or '')}"}
        request = self._http.build_request(
            exchange.method,
            url + exchange.path,
            params=exchange.query,
            content=content,
            timeout=httpx.Timeout(_ANSWER_SECONDS + exchange.waits, connect=_CONNECT_SECONDS),
            headers=headers | {"Authorization": f"Bearer {credential}"},
        )
        response = await self._http.send(request, stream=True)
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
