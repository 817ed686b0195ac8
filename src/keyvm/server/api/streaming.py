"""Responses whose body comes from a generator that holds a call into a guest."""

from collections.abc import AsyncGenerator, AsyncIterable, Mapping

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send


class GuestStream(StreamingResponse):
    """Closes `source` however the response ends, so that the workspace can park and the command go on."""

    def __init__(
        self,
        body: AsyncIterable[bytes],
        source: AsyncGenerator[object],
        media_type: str,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(body, status_code, headers, media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._source.aclose()
