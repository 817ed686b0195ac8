"""Commands and revisions of a file-first workspace."""

import uuid
from collections.abc import Mapping, Sequence
from urllib.parse import quote

import anyio

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange, checked, if_match, milliseconds, once, parse
from keyvm.client.operations import allowed_wait
from keyvm.client.resources.commands import Command, argv_of
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.trees import Execution, ExecutionRequest, Revision, TreeChange


class AsyncExecutions:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def run(
        self,
        command: Command,
        *,
        execution_id: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bytes | None = None,
        timeout: float | None = None,
        secret_refs: Sequence[str] | None = None,
        output_limit_bytes: int | None = None,
    ) -> Execution:
        """Run a command in a fresh machine, and publish the files that it changed. It cannot be cancelled.

        The same id and request give the same result, and run nothing.
        """
        body = checked(
            ExecutionRequest,
            execution_id=execution_id or f"ex-{uuid.uuid4()}",
            argv=argv_of(command),
            cwd=cwd,
            env=env,
            user=user,
            stdin=stdin,
            timeout_ms=milliseconds(timeout),
            secret_refs=secret_refs,
            output_limit_bytes=output_limit_bytes,
        )
        exchange = Exchange("POST", "/exec", body=body, headers={"Prefer": "wait=20"})
        with anyio.move_on_after(allowed_wait(None)):
            while not (execution := parse(Execution, await self._cell.send(exchange))).finished_at:
                pass
            return execution
        raise KeyvmError(
            "timeout",
            "The execution is taking longer than this call may wait. It goes on in the daemon.",
            hint="Repeat the call with this execution_id for its result.",
            retryable=True,
            details={"execution_id": body["execution_id"]},
        )

    async def get(self, execution_id: str) -> Execution:
        return await self._cell.call(Execution, "GET", f"/executions/{quote(execution_id, safe='')}")


class AsyncRevisions:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def list(self, *, limit: int = 50, cursor: str | None = None) -> Page[Revision]:
        """Return one page of revisions, newest first."""
        query = {"limit": limit} | ({"cursor": cursor} if cursor else {})
        return await self._cell.call(Page[Revision], "GET", "/revisions", query)

    async def diff(
        self, old: int, new: int, *, limit: int = 1000, cursor: str | None = None
    ) -> Page[TreeChange]:
        query = {"from": old, "to": new, "limit": limit, "cursor": cursor or 0}
        return await self._cell.call(Page[TreeChange], "GET", "/revisions/diff", query)

    async def restore(self, revision: int, *, if_tree_revision: int | None = None) -> Revision:
        """Make a new revision that has the files of an earlier one."""
        headers = once() | if_match(if_tree_revision)
        exchange = Exchange("POST", "/revisions/restore", body={"revision": revision}, headers=headers)
        return parse(Revision, await self._cell.send(exchange))
