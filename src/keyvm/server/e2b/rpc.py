"""Serving procedures over the Connect protocol, with pydantic models in JSON as their messages."""

import asyncio
import contextlib
import contextvars
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from connectrpc.method import IdempotencyLevel, MethodInfo
from connectrpc.server import ConnectASGIApplication, Endpoint
from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from keyvm.common.errors import KeyvmError
from keyvm.server.api.limits import MAX_JSON_BYTES, require_modest_json
from keyvm.server.e2b import errors
from keyvm.server.e2b.context import Inside
from keyvm.server.e2b.wire import Wire

Reply = dict[str, Any]
Emit = Callable[[Reply], Awaitable[None]]
F = TypeVar("F", bound=Callable[..., Awaitable[Reply | None]])
# The library notices that a client has left only when it has something to send.
_KEEPALIVE_SECONDS = 10
_INSIDE = contextvars.ContextVar[Inside]("inside")


@contextlib.contextmanager
def _connects_errors() -> Iterator[None]:
    try:
        yield
    except KeyvmError as error:
        raise errors.for_connect(error) from None


class JsonCodec:
    def name(self) -> str:
        return "json"

    def encode(self, message: Reply) -> bytes:
        return json.dumps(message).encode()

    def decode(self, data: bytes | bytearray, message_class: type[Wire]) -> Wire:
        with _connects_errors():
            require_modest_json(bytes(data))
            try:
                return message_class.model_validate_json(data or b"{}")
            except ValidationError as error:
                raise errors.invalid(error.errors()) from None


async def _streamed(produce: Callable[[Emit], Awaitable[object]], keepalive: Reply) -> AsyncIterator[Reply]:
    """Yield what is emitted. A producer waits for a slow client, and so holds its command back."""
    queue = asyncio.Queue[Reply | None](2)

    async def run() -> None:
        try:
            await produce(queue.put)
        except Exception:
            await queue.put(None)
            raise
        await queue.put(None)

    producing = asyncio.create_task(run())
    has_begun = False
    try:
        while True:
            try:
                async with asyncio.timeout(_KEEPALIVE_SECONDS if has_begun else None):
                    reply = await queue.get()
            except TimeoutError:
                reply = keepalive
            if reply is None:
                break
            has_begun = True
            yield reply
        with _connects_errors():
            await producing
    finally:
        producing.cancel()


class Service:
    """Collects procedures. Each takes the sandbox and its request, and one that streams also takes `emit`."""

    def __init__(self, name: str, keepalive: Reply) -> None:
        self._name = name
        self._keepalive = keepalive
        self.endpoints: dict[str, Any] = {}

    def procedure(self, name: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            async def answer(request: object, _: object) -> Reply:
                with _connects_errors():
                    return await function(_INSIDE.get(), request) or {}

            def stream(request: object, _: object) -> AsyncIterator[Reply]:
                return _streamed(lambda emit: function(_INSIDE.get(), request, emit), self._keepalive)

            taken = get_type_hints(function)["request"]
            takes_many = get_origin(taken) is AsyncIterator
            method = MethodInfo(
                name=name,
                service_name=self._name,
                input=get_args(taken)[0] if takes_many else taken,
                output=dict,
                idempotency_level=IdempotencyLevel.UNKNOWN,
            )
            endpoint: Any
            if "emit" in inspect.signature(function).parameters:
                endpoint = Endpoint.server_stream(method, stream)
            else:
                endpoint = (Endpoint.client_stream if takes_many else Endpoint.unary)(method, answer)
            self.endpoints[f"/{self._name}/{name}"] = endpoint
            return function

        return register


class Procedures(ConnectASGIApplication[None]):
    def __init__(self, *services: Service) -> None:
        self._known = {path: one for service in services for path, one in service.endpoints.items()}
        super().__init__(
            service=None,
            endpoints=lambda _: self._known,
            read_max_bytes=MAX_JSON_BYTES,
            compressions=(),
            codecs=[JsonCodec()],
        )

    @property
    def path(self) -> str:
        return "/"

    async def serve(self, inside: Inside, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._known:
            raise errors.unsupported(f"The procedure {scope['path'][:200]}")
        if "json" not in inside.headers.get("content-type", ""):
            raise errors.unsupported("A message that is not JSON")
        _INSIDE.set(inside)
        await self(scope, receive, send)
