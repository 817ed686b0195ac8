"""The calls that run cells. A *context* is a named kernel, whose cells run one after another."""

import asyncio
import contextlib

from keyvm.guest.commands import Commands
from keyvm.guest.kernels.cell import Cell
from keyvm.guest.kernels.kernel import Kernel
from keyvm.guest.timeouts import Timeout
from keyvm.protocol import methods
from keyvm.protocol.code import MAX_CONTEXTS
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, RefusalError, Request

_REMEMBERED_CELLS = 500
_CELLS_WITH_OUTPUT = 16
_GONE = "Its variables are gone, and the workspace's files are kept."


class _Context:
    def __init__(self, name: str, fields: methods.CellContext) -> None:
        self.name = name
        self.cwd = fields.get("cwd")
        self.kernel: Kernel | None = None
        self.turn = asyncio.Lock()
        self.is_closed = False


class Kernels:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._contexts: dict[str, _Context] = {}
        self._cells: dict[str, Cell] = {}
        self._running: dict[Cell, asyncio.Task[None]] = {}
        self._refusals: dict[Cell, RefusalError] = {}

    @property
    def is_busy(self) -> bool:
        return any(not cell.ended.is_set() for cell in self._running)

    async def _kernel_of(self, context: _Context, cell: Cell, fields: methods.RunCell) -> Kernel:
        if context.kernel and context.kernel.session.ended.is_set():
            cell.fields["note"] = (
                f"The last kernel {context.kernel.explain_death()}, so this is a new one. {_GONE}"
            )
            await self._drop_kernel(context)
        if not context.kernel:
            settings: methods.CellContext = {"context": context.name, "env": fields.get("env", {})}
            if context.cwd:
                settings["cwd"] = context.cwd
            context.kernel = await Kernel.start(self._commands, context.name, settings)
            cell.fields["new_kernel"] = True
        return context.kernel

    async def _drop_kernel(self, context: _Context) -> None:
        kernel, context.kernel = context.kernel, None
        if kernel:
            await kernel.close()

    async def _run(self, context: _Context, cell: Cell, fields: methods.RunCell, code: str) -> None:
        has_turn = False

        async def take_turn() -> None:
            nonlocal has_turn
            has_turn = await context.turn.acquire()

        # Waiting for other cells and running each have the whole time. A kernel's start counts for neither.
        limit = Timeout(fields["timeout_ms"] / 1000, lambda: cell.stop("timed_out"))
        try:
            await (
                until_first_ends(take_turn(), cell.stop_asked.wait())
                if context.turn.locked()
                else take_turn()
            )
            limit.cancel()
            kernel = (
                await self._kernel_of(context, cell, fields) if has_turn and not context.is_closed else None
            )
            if context.is_closed:
                cell.end("interrupted", "The code did not run, because its context was restarted.")
            elif not kernel or cell.stopped_as:
                cell.end(
                    cell.stopped_as or "interrupted", "The code did not run, because its context was busy."
                )
            else:
                limit = Timeout(fields["timeout_ms"] / 1000, lambda: cell.stop("timed_out"))
                await kernel.run(cell, code, fields.get("cell_env", {}))
                if context.is_closed:
                    cell.end("interrupted", f"The context was restarted. {_GONE}")
                elif not cell.ended.is_set():
                    cell.end("kernel_died", f"The kernel {kernel.explain_death()}. {_GONE}")
                    await self._drop_kernel(context)
        except RefusalError as refusal:
            # Nothing has run, so the same cell may be sent again.
            self._refusals[cell] = refusal
            self._cells.pop(fields["session_id"], None)
        finally:
            limit.cancel()
            cell.end("kernel_died")
            del self._running[cell]
            if has_turn:
                context.turn.release()

    def _begin(self, fields: methods.RunCell, code: str) -> Cell:
        name = fields["context"]
        if name not in self._contexts and len(self._contexts) >= MAX_CONTEXTS:
            message = f"A workspace may have {MAX_CONTEXTS} contexts."
            raise RefusalError("conflict", "too_many_contexts", message, "Close one, or use one that it has.")
        context = self._contexts.setdefault(name, _Context(name, fields))
        if not context.kernel and not context.turn.locked():
            context.cwd = fields.get("cwd", context.cwd)
        elif fields.get("cwd", context.cwd) != context.cwd:
            message = f"The context {name} runs already, so `cwd` would have no effect."
            raise RefusalError("conflict", "context_exists", message, "Restart it, or use %cd in the code.")
        cell = self._cells[fields["session_id"]] = Cell()
        self._running[cell] = asyncio.create_task(self._run(context, cell, fields, code))
        ended = [number for number, one in self._cells.items() if one.ended.is_set()]
        for number in ended[-_CELLS_WITH_OUTPUT - 1 : -_CELLS_WITH_OUTPUT]:
            self._cells[number].forget_output()
        for number in ended[:-_REMEMBERED_CELLS]:
            del self._cells[number]
        return cell

    async def run(self, request: Request[methods.RunCell], _: Stream) -> Message:
        """Start a cell unless its id is known, and wait for its end or, with offsets, for more text."""
        fields = request.fields
        if fields["restart"] and fields["session_id"] not in self._cells:
            await self._close(fields["context"])
        cell = self._cells.get(fields["session_id"]) or self._begin(fields, request.data.decode())
        offsets = fields.get("offsets")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(fields["wait_ms"] / 1000):
                while not cell.ended.is_set():
                    if offsets and any(one.size > offsets[name] for name, one in cell.streams.items()):
                        break
                    cell.changed.clear()
                    await (cell.changed if offsets else cell.ended).wait()
        if refusal := self._refusals.pop(cell, None):
            raise refusal
        return Message(cell.describe(offsets))

    async def interrupt(self, request: Request[methods.Session], _: Stream) -> Message:
        if not (cell := self._cells.get(request.fields["session_id"])):
            raise RefusalError("not_found", "cell_not_found", "There is no such cell.", "Check its id.")
        cell.stop("interrupted")
        return Message({})

    async def _close(self, name: str) -> bool:
        if context := self._contexts.get(name):
            context.is_closed = True
            await self._drop_kernel(context)
            # A kernel that was starting has its session's name until it is closed too.
            async with context.turn:
                await self._drop_kernel(context)
            if self._contexts.get(name) is context:
                del self._contexts[name]
        return bool(context)

    async def close(self, request: Request[methods.CellContext], _: Stream) -> Message:
        return Message({"existed": await self._close(request.fields["context"])})

    async def list(self, _: object, __: Stream) -> Message:
        def state_of(context: _Context) -> str:
            if context.turn.locked():
                return "busy"
            return "idle" if context.kernel and not context.kernel.session.ended.is_set() else "dead"

        listed = [
            {"name": name, "state": state_of(one), "cwd": one.cwd} for name, one in self._contexts.items()
        ]
        return Message({"data": listed})
