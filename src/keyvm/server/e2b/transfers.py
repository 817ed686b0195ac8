"""Reading and writing files, in constant memory."""

from collections.abc import AsyncIterator

import httpx
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from keyvm.client.connection.wire import Exchange
from keyvm.common.errors import KeyvmError
from keyvm.server.e2b.bodies import Parts, gunzipped
from keyvm.server.e2b.context import InSandbox, Inside
from keyvm.server.e2b.errors import unsupported

router = APIRouter()
_HELD_BYTES = 1 << 20
_MAX_FILES = 10_000
# With these, a browser saves a guest's file and never runs it on the API's origin.
_PASSED_ON = (
    *("content-type", "content-length", "content-disposition"),
    *("content-security-policy", "x-content-type-options", "cache-control"),
)


def _broken_off() -> KeyvmError:
    return KeyvmError("service_unavailable", "The transfer was cut, as by a pause.", hint="Send it again.")


class _Download(Response):
    def __init__(self, inside: Inside, path: str) -> None:
        super().__init__()
        self._inside = inside
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def pass_on(response: httpx.Response) -> None:
            nonlocal has_begun
            if has_begun:
                raise _broken_off()
            has_begun = True
            headers = [(name.encode(), response.headers[name].encode()) for name in _PASSED_ON]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for chunk in response.aiter_bytes():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        exchange = Exchange("GET", "/files", {"path": self._path}, consume=pass_on, repeatable=False)
        await self._inside.cell.send(exchange)


@router.get("/files")
async def download(path: str, inside: InSandbox) -> Response:
    return _Download(inside, await inside.path(path))


async def _write(inside: Inside, path: str, chunks: AsyncIterator[bytes]) -> dict[str, str]:
    if not path:
        raise KeyvmError("bad_request", "The file has no path.", hint="Give `path`, or a file name.")
    start = bytearray()
    while len(start) <= _HELD_BYTES and (chunk := await anext(chunks, None)) is not None:
        start += chunk
    is_whole = len(start) <= _HELD_BYTES
    is_sent = False

    async def streamed() -> AsyncIterator[bytes]:
        yield bytes(start)
        async for more in chunks:
            yield more

    def content() -> bytes | AsyncIterator[bytes]:
        nonlocal is_sent
        # A second attempt would write the file without the part that the first has taken.
        if is_sent:
            raise _broken_off()
        is_sent = not is_whole
        return bytes(start) if is_whole else streamed()

    files = inside.workspace.files
    if not is_whole:
        # This call takes the refusal that a suspended workspace or an old token would get.
        await inside.cell.send(Exchange("GET", "/files/owner", {"name": "0"}))
    written = await files._put(await inside.path(path), content, {"owner": inside.user})
    return {"name": written.file.name, "path": written.path, "type": "file"}


@router.post("/files")
async def upload(request: Request, inside: InSandbox, path: str = "") -> object:
    headers = request.headers
    if any(name.startswith("x-metadata-") for name in headers):
        raise unsupported("A file's metadata")
    if (encoding := headers.get("content-encoding", "identity")) not in ("gzip", "identity"):
        raise unsupported(f"The encoding {encoding[:40]}")
    chunks = gunzipped(request.stream()) if encoding == "gzip" else request.stream()
    if not (kind := headers.get("content-type", "")).startswith("multipart/"):
        return [await _write(inside, path, chunks)]
    parts = Parts(kind, chunks)
    written: list[dict[str, str]] = []
    while (name := await parts.next_name()) is not None:
        if len(written) >= (1 if path else _MAX_FILES):
            raise unsupported(f"An upload of several files to one path, or of over {_MAX_FILES:,},")
        written.append(await _write(inside, path or name, parts.content()))
    return written
