"""Commands of a file-first workspace: each in a fresh machine, with all its changes published or none."""

import asyncio
import contextlib
import hashlib
import logging
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from cachetools import LRUCache

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.common.listing import list_paths
from keyvm.features.file_first import nodes
from keyvm.features.file_first.checkout import Checkout
from keyvm.features.file_first.revisions import Revisions
from keyvm.models.base import ErrorDetail
from keyvm.models.commands import ExecRequest, Session, StreamName
from keyvm.models.trees import MAX_CHANGES, ROOT, Execution, ExecutionRequest
from keyvm.protocol.paths import resolve
from keyvm.runtimes.host import usage
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import RunRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.environment import Environment
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import Deleting, ExecutionEnded
from keyvm.workspaces.monitors.quotas import pause_after
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.scratch.machines import NoRoomError, Scratch, record_like

T = TypeVar("T")
_KEPT_CHECKOUTS = 16
_STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
_log = logging.getLogger(__name__)


def _lost(message: str) -> KeyvmError:
    hint = "Nothing was published. Run it again, with a new execution_id."
    return KeyvmError("service_unavailable", message, reason="lease_expired", hint=hint, retryable=True)


def _end(record: RunRecord, result: Execution, error: KeyvmError | None = None) -> RunRecord:
    """Finish the result, and return the record that has it."""
    result.state = "succeeded"
    result.finished_at = now()
    if error:
        result.state = "lost" if error.reason == "lease_expired" else "failed"
        result.tree_revision = None
        result.exit_code = None
        result.changed = []
        result.error = ErrorDetail(
            code=error.code, message=error.message, retryable=error.retryable, details=error.details
        )
    result.timings["total_ms"] = round((result.finished_at - result.created_at).total_seconds() * 1000)
    stored = result.model_dump(mode="json", exclude={"stdout", "stderr"})
    return replace(record, result=stored, completed_at=result.finished_at)


@dataclass
class Executions:
    store: Store
    blobs: Blobs
    revisions: Revisions
    environment: Environment
    commands: Commands
    scratch: Scratch
    dispatcher: Dispatcher
    limits: Limits
    events: Events
    # This has a checkout for each workspace that has run an execution lately.
    folder: Path

    def __post_init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}
        self._checkouts = LRUCache[str, Checkout](_KEPT_CHECKOUTS)
        self.events.subscribe(Deleting, lambda event: self.forget(event.workspace))

    async def load(self, **equal: object) -> None:
        for record in await self.store.find(RunRecord, kind="execution", completed_at=None, **equal):
            lost = _lost("The daemon stopped while it ran.")
            await self.store.save(_end(record, Execution.model_validate(record.result), lost))

    async def get(self, workspace: WorkspaceController, execution_id: str) -> Execution:
        if not (record := await self.store.find_one(RunRecord, workspace_id=workspace.id, name=execution_id)):
            hint = "Check the id. Executions are kept for 7 days."
            raise KeyvmError(
                "not_found", "There is no such execution.", reason="execution_not_found", hint=hint
            )
        output = {
            name: await asyncio.to_thread((await self.blobs.fetch(blob)).read_bytes)
            for name, blob in record.blobs.items()
        }
        return Execution.model_validate(record.result | output)

    async def run(
        self, workspace: WorkspaceController, request: ExecutionRequest, seconds: float | None
    ) -> tuple[Execution, bool]:
        """Return the result at its end or after `seconds`, and whether this request started it."""
        fingerprint = hashlib.sha256(request.model_dump_json().encode()).hexdigest()
        name = request.execution_id
        async with self.revisions.changing(workspace):
            earlier = await self.store.find_one(RunRecord, workspace_id=workspace.id, name=name)
            if earlier and earlier.fingerprint != fingerprint:
                message = "This execution_id was used for a different request."
                raise KeyvmError(
                    "conflict", message, reason="execution_id_reused", hint="Use a new one for each."
                )
            if not earlier:
                await self._start(workspace, request, fingerprint)
            task = (
                self._running.get(workspace.id) if self.revisions.holders.get(workspace.id) == name else None
            )
        if task and (await asyncio.wait([task], timeout=seconds))[0]:
            workspace.require_living()
            if not task.cancelled():
                task.result()
        return await self.get(workspace, name), not earlier

    async def _start(
        self, workspace: WorkspaceController, request: ExecutionRequest, fingerprint: str
    ) -> None:
        self.revisions.require_free(workspace)
        self.environment.variables(workspace, "exec", request)
        self.dispatcher.refuse_while_stopping()
        name = request.execution_id
        result = Execution(
            execution_id=name, state="running", base_revision=workspace.record.tree_revision, created_at=now()
        )
        stored = result.model_dump(mode="json")
        record = RunRecord(
            workspace_id=workspace.id, kind="execution", name=name, fingerprint=fingerprint, result=stored
        )
        self.limits.require_slot(workspace)
        with contextlib.ExitStack() as storing:
            storing.enter_context(workspace.activity.calls.add(None))
            await self.store.save(record)
            call = storing.pop_all()
        task = self._running[workspace.id] = self.scratch.spawn(self._run(workspace, request, record, result))
        self.revisions.holders[workspace.id] = name

        def release(_: object) -> None:
            del self._running[workspace.id], self.revisions.holders[workspace.id]
            call.close()
            workspace.note_use()

        task.add_done_callback(release)

    async def _run(
        self, workspace: WorkspaceController, request: ExecutionRequest, record: RunRecord, result: Execution
    ) -> None:
        checkout = self._checkouts.pop(workspace.id, None)
        checkout = checkout or Checkout(self.revisions.trees, self.folder / workspace.id)
        try:
            with self.blobs.lease():
                base = await self._check_out(workspace, checkout)
                output = await self._run_in_machine(workspace, request, result, checkout.folder)
                record = replace(record, blobs=output)
                await self._publish(workspace, record, result, checkout, base)
        except NoRoomError:
            await self.store.delete(record)
            raise KeyvmError(
                "service_unavailable",
                "The host has no memory for the execution just now. Nothing ran.",
                reason="no_execution_host",
                hint="Send it again, with the same execution_id.",
                retryable=True,
                details={"retry_after_seconds": 1},
            ) from None
        except (Exception, asyncio.CancelledError) as cause:
            error = refusals.explain(cause) if isinstance(cause, Exception) else _lost("It was cut short.")
            if error.code == "internal_error":
                _log.error("an execution failed", exc_info=cause)
            is_lost = error.code == "workspace_not_running" or error.reason == "guest_unresponsive"
            await self.store.save(_end(record, result, _lost("Its machine stopped.") if is_lost else error))
        else:
            self._checkouts[workspace.id] = checkout
        outcome = result.model_dump(
            include={"execution_id", "state", "exit_code", "timed_out"}, exclude_none=True
        )
        self.events.emit(ExecutionEnded(workspace, outcome | {"kind": "execution"}))

    async def _check_out(self, workspace: WorkspaceController, checkout: Checkout) -> str:
        """Bring the checkout to the workspace's tree, and return that tree's root."""
        base = await self.revisions.root(workspace)
        if checkout.root is None:
            await usage.remove(checkout.folder)
        await _in_thread(checkout.check_out, base)
        return base

    async def _publish(
        self,
        workspace: WorkspaceController,
        record: RunRecord,
        result: Execution,
        checkout: Checkout,
        base: str,
    ) -> None:
        began = time.monotonic()
        root = await _in_thread(checkout.store_changes, workspace.record.disk_gib)
        changed = await self.revisions.changes(base, root, 0, MAX_CHANGES + 1)
        if not changed and checkout.root is not None:
            await _in_thread(checkout.check_out, base)
        result.changed = changed[:MAX_CHANGES]
        result.changed_truncated = len(changed) > MAX_CHANGES
        result.tree_revision = result.base_revision + bool(changed)
        result.timings["publish_ms"] = round((time.monotonic() - began) * 1000)
        record = _end(record, result)
        # From here it has succeeded: a write that is queued goes through even if this task is cancelled.
        with contextlib.suppress(asyncio.CancelledError):
            if changed:
                await self.revisions.publish(workspace, root, f"execution {record.name}", record)
            else:
                await self.store.save(record)

    async def _run_in_machine(
        self, workspace: WorkspaceController, request: ExecutionRequest, result: Execution, folder: Path
    ) -> dict[str, str]:
        """Run the command, and return the blobs of its output."""
        kept = {name: bytearray() for name in _STREAMS}
        scratch = self.scratch

        def on_output(name: StreamName, data: bytes) -> None:
            kept[name] += data[: request.output_limit_bytes - len(kept[name])]

        plan = record_like(workspace.record)
        tree = attachments.make("tree", workspace.id, "", folder.relative_to(workspace.home), ROOT, "rw")
        plan = replace(plan, attachments=[*plan.attachments, tree])
        command = ExecRequest(
            session_id="execution", **request.model_dump(exclude={"execution_id", "output_limit_bytes"})
        )
        command.cwd = resolve(command.cwd or ".", ROOT)
        command.env = {"HOME": ROOT} | (command.env or {})
        began = time.monotonic()
        async with scratch.machine(plan, works_for=workspace) as machine:
            result.timings["boot_ms"] = round((time.monotonic() - began) * 1000)
            run = self.commands.run_to_end(machine, command, on_output)
            session = await _within_size(run, folder, workspace.record.disk_gib)
            await scratch.halt(machine)
            result.notices = machine.notices.take()
        result.timings["run_ms"] = round((time.monotonic() - began) * 1000)
        if session.state != "exited":
            hint = "Check the program, cwd and user."
            raise KeyvmError(
                "conflict", f"It could not start: {session.error}", reason="exec_failed_to_start", hint=hint
            )
        for name in ("exit_code", "term_signal", "timed_out", "out_of_memory"):
            setattr(result, name, getattr(session, name))
        for name, output in kept.items():
            setattr(result, f"{name}_truncated", getattr(session, f"{name}_size") > len(output))
        written = {name: bytes(output) for name, output in kept.items() if output}
        return dict(zip(written, await _in_thread(self.blobs.put, *written.values()), strict=True))

    async def idle_checkouts(self) -> list[Path]:
        return [folder for folder in await list_paths(self.folder, "*") if folder.name not in self._running]

    def give_up_checkout(self, folder: Path) -> Path | None:
        """Move the checkout aside for the caller to delete, unless an execution has begun in it."""
        if folder.name in self._running or not folder.exists():
            return None
        self._checkouts.pop(folder.name, None)
        return folder.rename(folder.with_name(f"old-{uuid.uuid4().hex}"))

    async def forget(self, workspace: WorkspaceController) -> None:
        if not workspace.is_file_first:
            return
        async with self.revisions.lock(workspace):
            if task := self._running.get(workspace.id):
                task.cancel()
                await asyncio.wait([task])
        self._checkouts.pop(workspace.id, None)
        await usage.remove(self.folder / workspace.id)
        await self.store.delete_all(RunRecord, workspace_id=workspace.id)
        await self.revisions.forget(workspace)


async def _in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run the work in a thread. A cancellation waits for it, lest its folder be deleted in use."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


async def _within_size(run: Coroutine[None, None, Session], folder: Path, most_gib: int) -> Session:
    """Await the command, and stop it if the folder outgrows its limit on the host's own disk."""
    running = asyncio.create_task(run)
    began = time.monotonic()
    try:
        while not (await asyncio.wait([running], timeout=pause_after(began)))[0]:
            began = time.monotonic()
            nodes.require_fitting(await usage.measure(folder), 0, most_gib)
        return running.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
