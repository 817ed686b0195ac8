"""Saving every workspace when the daemon stops."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from keyvm.common.errors import KeyvmError
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.host import Host
from keyvm.workspaces.machine.losses import suspend_notice
from keyvm.workspaces.operations.runner import OperationRunner
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.scratch.machines import Scratch
from keyvm.workspaces.scratch.pool import Pool
from keyvm.workspaces.tasks import log_failure


@dataclass(frozen=True)
class StopReport:
    """Each line begins with a workspace's key."""

    # These workspaces could not be saved.
    failures: list[str] = field(default_factory=list)
    # These were saved without their processes.
    notices: list[str] = field(default_factory=list)


@dataclass
class Shutdown:
    host: Host
    registry: Registry
    dispatcher: Dispatcher
    lifecycle: Lifecycle
    runner: OperationRunner
    scratch: Scratch
    pool: Pool
    _suspending: asyncio.Task[StopReport] | None = None

    async def stop_scratch_work(self) -> None:
        await self.scratch.stop()
        await self.pool.empty()

    async def suspend_everything(self) -> StopReport:
        """Save every workspace durably. One that still waits for its template is left to the next daemon."""
        self.dispatcher.is_stopping = True
        self._suspending = self._suspending or self.host.tasks.spawn(self._suspend_everything())
        return await asyncio.shield(self._suspending)

    async def _suspend_everything(self) -> StopReport:
        try:
            await self.stop_scratch_work()
        except Exception as error:
            log_failure("ending the scratch machines", error)
        report = StopReport()

        async def save(workspace: WorkspaceController) -> None:
            try:
                had_processes = bool(workspace.machine)
                await self._save(workspace)
                if had_processes and (loss := workspace.runtime.memory_loss(workspace.folder)):
                    report.notices.append(f"{workspace.record.key}: {suspend_notice(loss)}")
            except Exception as error:
                log_failure("saving a workspace", error)
                report.failures.append(f"{workspace.record.key}: {refusals.explain(error).message}")

        await asyncio.gather(*(save(one) for one in self.registry.loaded() if one.folder.exists()))
        return report

    async def _save(self, workspace: WorkspaceController) -> None:
        if workspace.record.desired_state != "deleted" and workspace.state != "failed":
            # If the database refuses, the workspace hibernates below, which needs no record.
            suspend = None
            with contextlib.suppress(KeyvmError):
                suspend = (await self.lifecycle.suspend(workspace, force=True)).operation
            if suspend and workspace.machine:
                await suspend.require_success()
        for queued in list(workspace.operations):
            await queued.wait_for_end()
        await workspace.run(lambda turn: turn.machine.save(force=True))
        if workspace.state != "deleted":
            await self.host.backend.make_durable(workspace)
        await self.runner.wait_until_stored(workspace)

    async def close(self) -> None:
        """End the daemon's own work. Machines that have not been saved run on, for the next daemon."""
        await self.scratch.stop()
        await self.host.tasks.cancel()
        for workspace in self.registry.loaded():
            if workspace.machine:
                await workspace.machine.detach()
        with contextlib.suppress(KeyvmError):
            await self.registry.store_facts()
        await self.host.runtimes.close()
