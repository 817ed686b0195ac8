"""A workspace's gateway to the network. It serves its guest's streams, and trusts nothing in them."""

import asyncio
import contextlib
import functools
import hashlib
import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.models.egress import EgressPolicy
from keyvm.protocol import methods
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError, relay
from keyvm.protocol.messages import receive, send
from keyvm.resources.egress import dialer, proxies, settings, this_host
from keyvm.resources.egress.authority import Authority
from keyvm.resources.egress.interception import intercept
from keyvm.resources.egress.policy import Address, Allowed, Host, parse_host
from keyvm.resources.egress.refusals import DeniedError, UnreachableError
from keyvm.resources.egress.registries import Registries
from keyvm.resources.egress.ssh_agent import SshAgentOffers
from keyvm.runtimes.host.files import most_open_files

MAX_STREAMS = 256
_MAX_REQUEST_BYTES = 1024
_REQUEST_SECONDS = 60
_LOOKUPS_AT_ONCE = 4
_REQUESTS_PER_SECOND = 200
# A server gets this long to accept what a guest sent before it closed the stream.
_DRAIN_SECONDS = 30

SecretsFor = Callable[[str, int], Mapping[bytes, bytes]]
OnFailure = Callable[[Host, int | None, DeniedError | UnreachableError], object]


class _Request(BaseModel):
    method: Literal["lookup", "connect", "trust", "mirrors", "ssh_agent"]
    host: str = ""
    port: int | None = Field(None, ge=1, le=65535)


class Uplink:
    """The state that all gateways share. Make it once the daemon listens, so it knows its ports."""

    def __init__(self, authority: Authority) -> None:
        self.dialler = dialer.Dialler(settings.permitted_ranges(), this_host.listening_ports())
        self.proxies = proxies.Proxies()
        self.authority = authority
        self._trusted = settings.trusted_certificates()
        self.registries = Registries(self._trusted)
        # Guests trust these certificates.
        self.certificates = self._trusted + authority.certificate
        self.trust_version = hashlib.sha256(self.certificates).hexdigest()[:16]
        # The package managers' configuration is read once by each daemon.
        self.mirrors_version = os.urandom(8).hex()
        # Guests together must leave the daemon descriptors for its own work.
        self.free_streams = most_open_files()[0] // 2

    @functools.cached_property
    def _client_tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self._trusted.decode() or None)

    def tls_contexts(self, host: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        """Return the contexts for dialling the host and for answering a guest in its name. This blocks."""
        return self._client_tls, self.authority.context_for(host)


class Gateway:
    def __init__(self, uplink: Uplink, policy: EgressPolicy, secrets_for: SecretsFor) -> None:
        self._uplink = uplink
        self._secrets_for = secrets_for
        self.allowed = Allowed(policy)
        self.ssh_agents = SshAgentOffers()
        self._streams = 0
        self._connections: dict[asyncio.Task[None], tuple[Host, int, OnFailure]] = {}
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._paid_until = 0.0

    def set_policy(self, policy: EgressPolicy) -> None:
        """Apply the policy to new connections. `cut_denied` deals with the open ones."""
        self.allowed = Allowed(policy)

    def guest_settings(self) -> methods.NetworkVersions:
        mirrors = self._uplink.mirrors_version if self.allowed.mode == "registries" else None
        return {"trust": self._uplink.trust_version, "mirrors": mirrors}

    @property
    def is_in_use(self) -> bool:
        return bool(self._streams)

    def reserve(self) -> bool:
        """Reserve room for a stream, and tell whether there was any. If so, `serve` must follow."""
        if self._streams >= MAX_STREAMS or not self._uplink.free_streams:
            return False
        self._streams += 1
        self._uplink.free_streams -= 1
        return True

    async def serve(self, stream: Stream, on_failure: OnFailure) -> None:
        try:
            with contextlib.suppress(
                LinkDownError, StreamClosedError, ProtocolError, ValidationError, OSError
            ):
                await self._pace()
                async with asyncio.timeout(_REQUEST_SECONDS):
                    request = _Request.model_validate((await receive(stream, _MAX_REQUEST_BYTES)).fields)
                await self._answer(request, stream, on_failure)
        finally:
            stream.close()
            self._streams -= 1
            self._uplink.free_streams += 1

    async def cut_denied(self) -> None:
        """End the connections that the policy no longer admits."""
        for task, (host, port, on_failure) in list(self._connections.items()):
            if not await self._admits(host) and task.cancel():
                on_failure(host, port, DeniedError(host, "not_allowed"))

    async def _pace(self) -> None:
        """Wait for the rate limit, which lets a second's worth of requests through at once."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - 1) + 1 / _REQUESTS_PER_SECOND
        if self._paid_until > now:
            await asyncio.sleep(self._paid_until - now)

    async def _answer(self, request: _Request, stream: Stream, on_failure: OnFailure) -> None:
        if request.method == "trust":
            return await send(stream, {}, self._uplink.certificates)
        if request.method == "ssh_agent":
            return await self.ssh_agents.hand_over(stream)
        if request.method == "mirrors":
            applies = self.allowed.mode == "registries"
            return await send(stream, await self._uplink.registries.variables() if applies else {})
        try:
            host = parse_host(request.host)
        except ValueError:
            return await send(stream, methods.Verdict(ok=False))
        try:
            if request.method == "connect" and request.port:
                return await self._connect(host, request.port, stream, on_failure)
            addresses, proxy = await self._route(host, None)
            await send(stream, methods.Verdict(ok=bool(addresses or proxy)))
        except KeyvmError as error:
            on_failure(host, request.port, UnreachableError(error.message.rstrip(".")))
            await send(stream, methods.Verdict(ok=False))
        except (DeniedError, UnreachableError) as failure:
            on_failure(host, request.port, failure)
            await send(stream, methods.Verdict(ok=False))

    async def _admits(self, host: Host) -> bool:
        if self.allowed.mode != "registries" or self.allowed.admits(host):
            return self.allowed.admits(host)
        registries = await self._uplink.registries.hosts(wanted=host)
        return self.allowed.admits(host, registries)

    async def _resolve(self, host: Host) -> list[Address]:
        async with self._lookups:
            return await self._uplink.dialler.resolve(host)

    async def _route(self, host: Host, port: int | None) -> tuple[list[Address], proxies.Proxy | None]:
        if not await self._admits(host):
            raise DeniedError(host, "not_allowed")
        dialler = self._uplink.dialler
        found = await self._resolve(host)
        is_mirror = self.allowed.mode == "registries" and self._uplink.registries.is_mirror(host, port)
        addresses = dialler.judge(host, found, port, is_mirror)
        proxy = None if any(one.is_loopback for one in addresses) else self._uplink.proxies.choose(host, port)
        if proxy:
            # The proxy picks the address, and may run on this host.
            for address in found:
                dialler.judge(host, [address], port, is_mirror)
            if port in dialler.daemon_ports:
                raise DeniedError(host, "daemon_port")
        return addresses, proxy

    async def _connect(self, host: Host, port: int, stream: Stream, on_failure: OnFailure) -> None:
        task = asyncio.current_task()
        assert task
        # The connection is listed before it is checked, so that it misses no change of policy.
        self._connections[task] = host, port, on_failure
        try:
            addresses, proxy = await self._route(host, port)
            with await (self._reach(proxy) if proxy else dialer.connect(addresses, port)) as connection:
                read: Callable[[], Awaitable[bytes]] = stream.read
                if proxy and port == proxies.HTTP_PORT:
                    read = proxies.ForwardedRequests(stream, proxy, host).read
                elif proxy:
                    await proxies.open_tunnel(connection, proxy, host, port)
                if isinstance(host, str) and self._secrets_for(host, port):
                    contexts = await asyncio.to_thread(self._uplink.tls_contexts, host)
                    secrets = functools.partial(self._secrets_for, host, port)
                    return await intercept(stream, connection, host, port, *contexts, secrets)
                await send(stream, methods.Verdict(ok=True))
                async with asyncio.timeout(None) as deadline:
                    clock = asyncio.get_running_loop().time
                    stream.on_end = lambda: deadline.reschedule(
                        clock() + _DRAIN_SECONDS * stream.closed_by_peer
                    )
                    try:
                        await relay(stream, connection, read)
                    finally:
                        stream.on_end = None
        finally:
            del self._connections[task]

    async def _reach(self, proxy: proxies.Proxy) -> socket.socket:
        """Connect to the host's proxy. The operator chose its address, so that is not checked."""
        try:
            return await dialer.connect(await self._resolve(proxy.host), proxy.port)
        except UnreachableError as error:
            raise UnreachableError(f"the host's proxy was not reached ({error})") from None
