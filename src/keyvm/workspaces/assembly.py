"""The parts of the workspace rules put together, with their start-up and shutdown."""

import asyncio
import collections
import contextlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

from keyvm import metrics
from keyvm.errors import KeyvmError
from keyvm.home import Home, cache_folder
from keyvm.models.egress import EgressPolicy
from keyvm.models.sizes import ResizeRequest
from keyvm.models.workspaces import Operation
from keyvm.network.authority import Authority
from keyvm.runtimes.choice import Runtimes
from keyvm.secrets.catalog import Secrets
from keyvm.secrets.vault import Vault
from keyvm.settings import DaemonSettings
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, ProjectRecord, WorkspaceRecord
from keyvm.templates.catalog import Catalog
from keyvm.templates.sources import Sources
from keyvm.volumes.catalog import Volumes
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import Keeping
from keyvm.workspaces.bursts.service import Bursts
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.calls.files import Files
from keyvm.workspaces.calls.git import Git
from keyvm.workspaces.calls.terminals import Terminals
from keyvm.workspaces.calls.tunnels import Tunnels
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config.environment import Environment
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.desktop.browser import Browser
from keyvm.workspaces.desktop.service import Desktop
from keyvm.workspaces.machine import sessions
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.monitors.compression import keep_compressing
from keyvm.workspaces.monitors.disk_guard import DiskGuard
from keyvm.workspaces.monitors.expiry import Expiry
from keyvm.workspaces.monitors.fork_bombs import Crowding
from keyvm.workspaces.monitors.idle import Idling
from keyvm.workspaces.monitors.quotas import Quotas
from keyvm.workspaces.operations.base import Performer
from keyvm.workspaces.operations.resize import target_of
from keyvm.workspaces.operations.runner import OperationHandle, Operations
from keyvm.workspaces.operations.start import Transitions
from keyvm.workspaces.operations.startup import Startups
from keyvm.workspaces.operations.swap import Replacing
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.fork import Forking
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.open import Opening
from keyvm.workspaces.requests.policies import Policies
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.requests.volumes import Attaching
from keyvm.workspaces.scratch.machines import Scratch
from keyvm.workspaces.scratch.pool import Pool
from keyvm.workspaces.tasks import Tasks, log_failure
from keyvm.workspaces.views import upgrade_target


@dataclass(frozen=True)
class Seams:
    """The parts that a cluster replaces."""

    blobs: Blobs
    admission: Admission
    registry: Registry

    @classmethod
    def of_one_host(cls, home: Home, settings: DaemonSettings, store: Store, runtimes: Runtimes) -> "Seams":
        return cls(
            Blobs(home.blobs), Admission(settings), Registry(store, home.machines, runtimes, Keeping())
        )


class Workspaces:
    def __init__(
        self,
        home: Home,
        settings: DaemonSettings,
        store: Store,
        runtimes: Runtimes,
        projects: Mapping[str, ProjectRecord],
        seams: Seams,
    ) -> None:
        self.runtimes = runtimes
        self._store = store
        self._compress_after = settings.compress_after_seconds
        self._tasks = tasks = Tasks()
        self._suspending: asyncio.Task[list[str]] | None = None
        self.blobs = seams.blobs
        self.vault = Vault(settings.secrets_key_file or home.secrets_key)
        self.secrets = secrets = Secrets(store, self.vault)
        self.volumes = volumes = Volumes(store, home.volumes)
        self.catalog = catalog = Catalog(store)
        self.sources = Sources(
            home.root, runtimes.images_folder, cache_folder(), seams.registry.keeping.bring_images
        )
        self.egress = Egress(tasks, secrets, Authority(home.authority), projects)
        self.admission = admission = seams.admission
        self.power = power = Power(tasks, self.egress, admission, [home.root, cache_folder()])
        self.registry = registry = seams.registry
        self.operations = operations = Operations(store, tasks)
        self.checkpoints = checkpoints = Checkpoints(store, power, home.checkpoints)
        transitions = Transitions(power, runtimes, catalog, self.sources, settings.capacity_wait_seconds)
        replacing = Replacing(store, power, transitions, checkpoints)
        self.performer = performer = Performer(
            registry, operations, power, transitions, checkpoints, replacing
        )
        self.lifecycle = lifecycle = Lifecycle(store, registry, operations, performer, tasks)
        self.environment = environment = Environment(store, registry, catalog, secrets)
        self.attaching = attaching = Attaching(store, registry, volumes, power, lifecycle)
        self.scratch = scratch = Scratch(store, registry, power, lifecycle, tasks)
        self._pool = pool = Pool(settings.warm_pool, store, catalog, self.egress, power, lifecycle, scratch)
        self.opening = Opening(
            registry,
            lifecycle,
            self.egress,
            catalog,
            environment,
            attaching,
            runtimes,
            pool,
            admission.budget_mib,
        )
        self.forking = Forking(registry, lifecycle, operations, checkpoints, tasks, admission.budget_mib)
        self.idling = idling = Idling(settings, power, lifecycle, tasks)
        lifecycle.on_running, admission.ways_to_evict = idling.watch, [pool.give_up, idling.make_room]
        self.expiry = Expiry(settings, store, registry, lifecycle, idling, checkpoints, projects, tasks)
        self.access = access = Access(power, lifecycle, idling, tasks)
        self.policies = Policies(idling, access)
        self.commands = Commands(access, environment)
        self.terminals = Terminals(access, self.commands)
        self.git = Git(self.commands)
        self.files = Files(access)
        self.browser = Browser(access)
        self.desktop = Desktop(registry, catalog, access)
        self.tunnels = Tunnels(access, lifecycle, self.desktop)
        self.bursts = bursts = Bursts(store, self.blobs, power, lifecycle, access, self.commands, scratch)
        performer.burst = bursts.perform
        performer.on_started = Startups(catalog, access.send, environment.variables).follow
        performer.before_delete.append(bursts.forget)
        replacing.on_replaced = bursts.forget
        guard = DiskGuard(settings.disk_reserve_mib, home.root, lifecycle, tasks)
        power.on_awake += [Quotas(volumes, tasks).watch, guard.watch, Crowding(tasks).watch, idling.watch]

    async def load(self) -> None:
        self.registry.machines.mkdir(exist_ok=True)
        for part in (self.secrets, self.volumes, self.catalog):
            await part.load()

    async def reconcile(self) -> None:
        """Make the store and what really runs agree, and go on with whatever the last daemon left undone."""
        await self.bursts.load()
        for folder in list(self.registry.machines.iterdir()):
            if not (workspace := await self.registry.find(folder.stem)):
                continue
            if folder.suffix == DRAFT_SUFFIX:
                await workspace.runtime.remove(folder)
            elif machine := await workspace.runtime.adopt(folder):
                self.power.own(workspace, machine)
            else:
                self.registry.unload(workspace)
        for record in await self._store.find(WorkspaceRecord, observed_state="running", mode="processful"):
            await self.go_on_running(self.registry.load(record))
        for operation in await self._store.unfinished_operations():
            owner = await self.registry.find(operation.workspace_id)
            assert owner
            self.run_again(owner, operation)
        await self.scratch.remove_leftovers()

    def begin_rounds(self) -> None:
        self._tasks.supervise("expiry", self.expiry.keep_sweeping)
        self._tasks.supervise(
            "compression", lambda: keep_compressing(self._store, self.registry, self._compress_after)
        )

    async def go_on_running(self, workspace: Workspace) -> None:
        """One that another daemon has stored as running. Its machine has been adopted, if it has one."""
        is_saved = workspace.is_away or workspace.runtime.is_saved(workspace.folder)
        if not is_saved:
            # It was awake when the last daemon ended, which may not have stored that.
            workspace.note_work()
        if workspace.machine:
            self._tasks.spawn(self._take_over(workspace))
        elif workspace.is_away or workspace.runtime.is_durable(workspace.folder):
            self.idling.watch(workspace)
        elif is_saved:
            # It may have been saved only for a fork, with a command in it.
            self._tasks.spawn(self._take_over(workspace))
        else:
            workspace.enter("suspended")
            await workspace.store_facts()

    def run_again(self, workspace: Workspace, operation: OperationRecord) -> None:
        if operation.completed_at:
            self._tasks.spawn(self.operations.settle(workspace, OperationHandle(operation)))
        else:
            self.lifecycle.queue(workspace, OperationHandle(replace(operation, state="queued")))

    async def _take_over(self, workspace: Workspace) -> None:
        """It may have been paused for a step that never came, with a command in it."""
        await self.power.take_up(workspace)
        self.idling.watch(workspace)
        await sessions.recall(workspace)

    async def set_egress_now(self, workspace: Workspace, policy: EgressPolicy) -> None:
        """Its next command also has the variables that go with the mode, which otherwise come with a wake."""
        if policy != EgressPolicy.model_validate(workspace.record.egress):
            await self.egress.set_policy(workspace, policy)
            async with workspace.lock:
                await self.power.freeze(workspace)
                await self.power.wake(workspace)

    async def upgrade(self, workspace: Workspace, at: str, attempt: Attempt | None) -> Outcome:
        refusals.require_living(workspace)
        if workspace.is_away:
            async with workspace.lock:
                await workspace.keeping.bring(workspace)
        if not upgrade_target(workspace):
            message = "The workspace has today's agent and the size that it should have."
            raise KeyvmError("conflict", message, reason="already_current", hint="Just use it.")
        return await self.lifecycle.add(workspace, "upgrade", attempt, at=at)

    async def resize(self, workspace: Workspace, request: ResizeRequest, attempt: Attempt | None) -> Outcome:
        refusals.require_living(workspace)
        target_of(workspace, request, self.admission.budget_mib)
        return await self.lifecycle.add(workspace, "resize", attempt, **request.model_dump(exclude_none=True))

    async def roll_back(self, workspace: Workspace, name: str, attempt: Attempt | None) -> Outcome:
        refusals.require_living(workspace)
        checkpoint = await self.checkpoints.find(workspace, name)
        return await self.lifecycle.add(
            workspace, "rollback", attempt, checkpoint_id=checkpoint.id, applied=checkpoint.applied
        )

    async def delete_checkpoint(self, workspace: Workspace, name: str) -> None:
        async with workspace.lock:
            await self.checkpoints.drop(workspace, await self.checkpoints.find(workspace, name))

    async def list_operations(
        self, workspace: Workspace, before: str | None, limit: int, state: str | None, **equal: object
    ) -> list[Operation]:
        if state in ("queued", "capacity_pending", "running"):
            # The store has them all as queued.
            equal["completed_at"] = None
        elif state:
            equal["state"] = state
        found = await self._store.page(
            OperationRecord, before=before, limit=limit, workspace_id=workspace.id, **equal
        )
        current = (self.operations.freshest(one).record for one in found)
        return [
            Operation.model_validate(one, from_attributes=True)
            for one in current
            if state in (None, one.state)
        ]

    async def count(self) -> None:
        """Set the gauges."""
        counts = collections.Counter(
            await self._store.values(WorkspaceRecord, "observed_state", deleted_at=None)
        )
        counts["hibernated"] = counts.pop("running", 0)
        for workspace in self.registry.loaded():
            if workspace.record.observed_state == "running" and workspace.machine:
                counts["hibernated"] -= 1
                counts[workspace.residency] += 1
        for state in ("creating", "resident", "frozen", "hibernated", "suspended", "failed"):
            metrics.WORKSPACES.labels(state).set(counts[state])
        metrics.MEMORY.labels("budget").set(self.admission.budget_mib << 20)
        metrics.MEMORY.labels("promised").set(sum(self.admission.promised.values()) << 20)
        metrics.DISK.set(shutil.disk_usage(self.registry.machines).free)

    async def stop_scratch_work(self) -> None:
        await self.scratch.stop()
        await self._pool.empty()

    async def suspend_everything(self) -> list[str]:
        """Save every workspace durably, and say of each that could not be saved why not.

        A workspace that is still waiting for its template is left for the next start.
        """
        self.lifecycle.stopping = True
        self._suspending = self._suspending or self._tasks.spawn(self._suspend_everything())
        return await asyncio.shield(self._suspending)

    async def _suspend_everything(self) -> list[str]:
        try:
            await self.stop_scratch_work()
        except Exception as error:
            log_failure("ending the scratch machines", error)
        failures = []

        async def save(workspace: Workspace) -> None:
            try:
                await self._save_for_stop(workspace)
            except Exception as error:
                log_failure("saving a workspace", error)
                failures.append(f"{workspace.record.key}: {refusals.explain(error).message}")

        await asyncio.gather(*(save(one) for one in self.registry.loaded() if one.folder.exists()))
        return failures

    async def _save_for_stop(self, workspace: Workspace) -> None:
        if workspace.record.desired_state != "deleted" and workspace.state != "failed":
            # If the database refuses, the workspace hibernates below, which needs no record.
            suspension = None
            with contextlib.suppress(KeyvmError):
                suspension = (await self.lifecycle.suspend(workspace, None)).operation
            if suspension and workspace.machine:
                await suspension.require_success()
        for queued in list(workspace.operations):
            await queued.wait_for_end()
        async with workspace.lock:
            await self.power.close_reader(workspace)
            await self.power.save(workspace)
        if workspace.state != "deleted":
            await workspace.keeping.make_durable(workspace)
        await self.operations.wait_until_stored(workspace)

    async def close(self) -> None:
        await self.scratch.stop()
        await self._tasks.cancel()
        for workspace in self.registry.loaded():
            if workspace.machine:
                await workspace.machine.detach()
        with contextlib.suppress(KeyvmError):
            await self.expiry.store_use()
        await self.runtimes.close()
