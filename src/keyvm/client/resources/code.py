"""Python code on a Jupyter kernel in a workspace."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

import anyio

from keyvm.client.connection.cell import Cell as Connection
from keyvm.client.connection.wire import Exchange, checked, milliseconds, parse
from keyvm.client.operations import seconds_left
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.code import Cell, CellRequest, Context

# The code is interrupted this long before the caller's deadline, so that its output can still come back.
_OUTPUT_MARGIN_SECONDS = 6
_ABANDON_SECONDS = 3


class AsyncCode:
    def __init__(self, cell: Connection) -> None:
        self._connection = cell

    async def run(
        self,
        code: str,
        *,
        context: str = "default",
        restart: bool = False,
        cwd: str | None = None,
        timeout: float = 300,
    ) -> Cell:
        """Run code as a notebook's cell, with the variables that earlier cells of its context have left.

        An exception in the code is not raised here, but is the result's `error`. After `timeout` seconds, or
        if the call is cancelled, the code is interrupted and the variables stay.
        """
        cell_id = uuid.uuid4().hex
        body = checked(
            CellRequest,
            cell_id=cell_id,
            code=code,
            context=context,
            restart=restart,
            cwd=cwd,
            timeout_ms=milliseconds(timeout),
        )

        def fit_into_deadline() -> None:
            if (left := seconds_left()) < timeout + _OUTPUT_MARGIN_SECONDS:
                body["timeout_ms"] = max(
                    round(min(timeout, max(left - _OUTPUT_MARGIN_SECONDS, left / 2)) * 1000), 1
                )

        exchange = Exchange("POST", "/code/run", body=body, before_attempt=fit_into_deadline)
        notices: list[str] = []
        try:
            while (cell := parse(Cell, await self._connection.send(exchange))).state == "running":
                exchange.may_have_arrived = True
                notices += cell.notices
        except KeyvmError:
            raise
        except BaseException:
            with anyio.move_on_after(_ABANDON_SECONDS, shield=True), suppress(KeyvmError):
                await self._connection.send(Exchange("POST", f"/code/cells/{cell_id}/interrupt"), wake=False)
            raise
        cell.notices = list(dict.fromkeys(notices + cell.notices))
        return cell

    async def contexts(self) -> Sequence[Context]:
        return (await self._connection.call(Page[Context], "GET", "/code/contexts")).data

    async def close(self, context: str = "default") -> None:
        """End a context's kernel, with its variables and any code that it runs."""
        await self._connection.send(Exchange("DELETE", f"/code/contexts/{quote(context, safe='')}"))
