"""Git in a workspace. A git command that fails raises nothing: check the result's `exit_code`."""

from collections.abc import Sequence

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import checked, milliseconds, once
from keyvm.client.operations import seconds_left
from keyvm.models.git import CloneRequest, CommitRequest, GitResult, GitStatus

_OUTPUT_MARGIN_SECONDS = 2


class AsyncGit:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def clone(
        self,
        url: str,
        path: str,
        *,
        branch: str | None = None,
        depth: int | None = None,
        filter: str | None = None,
        parallelism: int | None = None,
        timeout: float = 600,
    ) -> GitResult:
        timeout = min(timeout, max(seconds_left() - _OUTPUT_MARGIN_SECONDS, seconds_left() / 2))
        options = {"branch": branch, "depth": depth, "filter": filter, "parallelism": parallelism}
        body = checked(CloneRequest, url=url, path=path, timeout_ms=milliseconds(timeout), **options)
        return await self._cell.call(GitResult, "POST", "/git/clone", body=body, headers=once())

    async def status(self, path: str) -> GitStatus:
        return await self._cell.call(GitStatus, "GET", "/git/status", {"path": path})

    async def commit(
        self,
        path: str,
        message: str,
        *,
        all: bool = True,
        paths: Sequence[str] | None = None,
        author_name: str | None = None,
        author_email: str | None = None,
    ) -> GitResult:
        author = {"author_name": author_name, "author_email": author_email}
        body = checked(CommitRequest, path=path, message=message, all=all, paths=paths, **author)
        return await self._cell.call(GitResult, "POST", "/git/commit", body=body, headers=once())
