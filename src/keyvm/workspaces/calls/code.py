"""Code cells, from the host's side. Their kernels and their results are in the guest."""

import contextlib
from typing import cast

from pydantic import ValidationError

from keyvm.models.base import Page
from keyvm.models.code import Cell, CellRequest, Context, Table
from keyvm.models.commands import Launch
from keyvm.protocol import methods
from keyvm.protocol.code import TABLE_TYPE
from keyvm.protocol.messages import Message
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.config import mounts
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.installer import Installer

_LOST = "The workspace's machine stopped, and the code may have run in part. Its variables are gone."


def _with_tables(cell: Cell) -> Cell:
    for output in cell.outputs:
        if isinstance(table := output.data.pop(TABLE_TYPE, None), dict):
            with contextlib.suppress(ValidationError):
                output.table = Table.model_validate(table | {"rows": table.get("data")})
    return cell


class Code:
    def __init__(self, access: Access, commands: Commands, installer: Installer) -> None:
        self._access = access
        self._commands = commands
        self._installer = installer

    async def run(self, workspace: WorkspaceController, request: CellRequest) -> Cell:
        names = {"cell_id": request.cell_id, "context": request.context}

        def parse(answer: Message) -> Cell:
            error = {"error": answer.fields.get("exception")}
            cell = _with_tables(Cell.model_validate(answer.fields | names | error))
            cell.notices = mounts.take_notices(workspace)
            return cell

        launch = await self._commands.launch_fields(
            workspace, Launch(session_id=request.cell_id, cwd=request.cwd)
        )
        fields = {**launch, **request.model_dump(include={"context", "restart", "timeout_ms", "wait_ms"})}
        fields["cell_env"] = request.env
        if request.offsets is not None:
            fields["offsets"] = {"stdout": 0, "stderr": 0, **request.offsets}
        run = methods.CELLS_RUN(cast(methods.RunCell, fields), request.code.encode(errors="replace"))
        lost = Cell.model_validate(names | {"state": "kernel_died", "note": _LOST})
        async with self._installer.providing(workspace, "kernel"):
            return await self._commands.ask(workspace, run, parse, lambda _: lost, starts=True)

    async def interrupt(self, workspace: WorkspaceController, cell_id: str) -> None:
        await self._access.send(workspace, methods.CELLS_INTERRUPT({"session_id": cell_id}))

    async def contexts(self, workspace: WorkspaceController) -> Page[Context]:
        return await self._access.call(workspace, methods.CONTEXTS_LIST({}), Page[Context])

    async def close(self, workspace: WorkspaceController, context: str) -> None:
        await self._access.send(workspace, methods.CONTEXTS_CLOSE({"context": context}))
