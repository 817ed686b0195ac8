"""The code interpreter's routes, on the kernels of `run_code`."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import anyio
from fastapi import APIRouter, Response

from keyvm.client.connection.wire import Exchange, checked
from keyvm.common.errors import KeyvmError
from keyvm.models.code import Cell, CellOutput, CellRequest, Context
from keyvm.server.api.streaming import GuestStream
from keyvm.server.e2b.context import InSandbox, Inside
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.wire import Wire

router = APIRouter()
# The SDK keeps the time itself, and leaves when that is up, which interrupts the code.
_LONGEST_MS = 86_400_000
_ABANDON_SECONDS = 3
# Until the answer begins, nothing notices that the SDK has left.
_FIRST_WAIT_MS = 1000
_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class _InLanguage(Wire):
    language: str | None = None

    def require_python(self) -> None:
        if (self.language or "python").lower() != "python":
            raise unsupported(f"The language {str(self.language)[:40]}", "Run it as a command.")


class _Execute(_InLanguage):
    code: str
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(_InLanguage):
    cwd: str | None = None


def _result(output: CellOutput) -> dict[str, Any]:
    result = {_FORMS[kind]: value for kind, value in output.data.items() if kind in _FORMS}
    result["extra"] = {kind: value for kind, value in output.data.items() if kind not in _FORMS}
    # A table that is cut would pass for the whole frame.
    if (table := output.table) and len(table.rows) == table.total_rows and len(table.columns) < 100:  # noqa: SIM102
        if all(len(row) == len(table.columns) for row in table.rows):
            result["data"] = {
                str(name): [row[at] for row in table.rows] for at, name in enumerate(table.columns)
            }
    return result | {"type": "result", "is_main_result": output.is_value}


def _error(name: str, value: str, traceback: str = "") -> dict[str, Any]:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _news(cell: Cell) -> Iterator[dict[str, Any]]:
    for stream, text in (("stdout", cell.stdout), ("stderr", cell.stderr)):
        if text:
            yield {"type": stream, "text": text, "timestamp": time.time_ns()}
    if cell.state == "running":
        return
    yield from map(_result, cell.outputs)
    if cell.error:
        yield _error(cell.error.name, cell.error.message, cell.error.traceback)
    elif cell.state != "succeeded":
        yield _error(cell.state, cell.note or "")
    yield {"type": "number_of_executions", "execution_count": cell.execution_count}
    yield {"type": "end_of_execution"}


async def _follow(inside: Inside, body: dict[str, Any]) -> AsyncGenerator[bytes]:
    """Yield nothing once the cell has begun, and then its lines."""
    cell = None
    try:
        cell = await inside.cell.call(Cell, "POST", "/code/run", body=body | {"wait_ms": _FIRST_WAIT_MS})
        yield b""
        while True:
            yield b"".join(json.dumps(one).encode() + b"\n" for one in _news(cell))
            if cell.state != "running":
                return
            body["offsets"] = {"stdout": cell.stdout_size, "stderr": cell.stderr_size}
            try:
                await inside.require_running()
                exchange = Exchange("POST", "/code/run", body=body, may_have_arrived=True)
                cell = Cell.model_validate_json((await inside.cell.send(exchange, wake=False)).content)
            except KeyvmError as error:
                yield json.dumps(_error(error.reason or error.code, str(error))).encode() + b"\n"
                return
    finally:
        if cell and cell.state == "running":
            with anyio.move_on_after(_ABANDON_SECONDS, shield=True), contextlib.suppress(KeyvmError):
                await inside.cell.send(Exchange("POST", f"/code/cells/{cell.cell_id}/interrupt"), wake=False)


async def _context(inside: Inside, name: str) -> Context:
    for context in [*await inside.workspace.code.contexts(), Context(name="default", state="idle")]:
        if context.name == name:
            return context
    raise KeyvmError("not_found", "There is no such context.", hint="List the contexts.")


def _describe(inside: Inside, name: str, cwd: str | None) -> dict[str, object]:
    return {"id": name, "language": "python", "cwd": cwd or inside.workspace.view.default_cwd or "/home/user"}


@router.post("/execute")
async def execute(body: _Execute, inside: InSandbox) -> Response:
    body.require_python()
    request = checked(
        CellRequest,
        cell_id=uuid.uuid4().hex,
        code=body.code,
        context=body.context_id and (await _context(inside, body.context_id)).name,
        env=inside.env | (body.env_vars or {}),
        timeout_ms=_LONGEST_MS,
        offsets={},
    )
    lines = _follow(inside, request)
    await anext(lines)
    return GuestStream(lines, lines, "application/x-ndjson")


@router.post("/contexts")
async def create_context(body: _NewContext, inside: InSandbox) -> object:
    body.require_python()
    await inside.workspace.code.run("", context=(name := uuid.uuid4().hex), cwd=body.cwd)
    return _describe(inside, name, (await _context(inside, name)).cwd)


@router.get("/contexts")
async def list_contexts(inside: InSandbox) -> object:
    folders = {"default": None} | {one.name: one.cwd for one in await inside.workspace.code.contexts()}
    return [_describe(inside, name, cwd) for name, cwd in folders.items()]


@router.delete("/contexts/{name}", status_code=204)
async def remove_context(name: str, inside: InSandbox) -> None:
    await inside.workspace.code.close((await _context(inside, name)).name)


@router.post("/contexts/{name}/restart", status_code=204)
async def restart_context(name: str, inside: InSandbox) -> None:
    await inside.workspace.code.run("", context=name, restart=True, cwd=(await _context(inside, name)).cwd)
