"""The core on a fake runtime, with a real database. It can be stopped, crashed and started again."""

import asyncio

from fakes.runtime import FakeRuntime, Host

from keyvm.common.events import Events
from keyvm.common.home import Home
from keyvm.common.settings import DaemonSettings
from keyvm.resources.secrets.vault import Vault
from keyvm.runtimes.choice import Choice, Runtimes
from keyvm.store.blobs import Blobs
from keyvm.store.records import OperationRecord, OrganizationRecord, ProjectRecord, WorkspaceRecord
from keyvm.store.sqlite import SqliteStore
from keyvm.workspaces.assembly import Deployment, Tenancy, Workspaces
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.requests.clearance import Clearance
from keyvm.workspaces.requests.open import Opener
from keyvm.workspaces.requests.receipts import Attempt
from keyvm.workspaces.tasks import Supervisor

ORGANIZATION = OrganizationRecord(name="fake")
PROJECT = ProjectRecord(organization_id=ORGANIZATION.id, name="fake")
OPENER = Opener(Clearance(PROJECT, "operator"))


async def make_database(path):
    store = SqliteStore(path)
    await store.migrate()
    await store.save(ORGANIZATION, PROJECT)
    store.close()


class _Store(SqliteStore):
    def __init__(self, path, faults):
        super().__init__(path)
        self._faults = faults

    def _store(self, write, rows, gone):
        async def write_or_fail():
            self._faults.store_step()
            await SqliteStore._store(self, write, rows, gone)
            self._faults.step()

        return asyncio.ensure_future(write_or_fail())


class _Runtimes(Runtimes):
    def __init__(self, settings, home, host):
        super().__init__(settings, home)
        self._fake = FakeRuntime(host, self.images_folder)
        self.wanted = "fake"

    def _load(self, name):
        return self._fake

    async def _choose(self, report):
        return Choice(self._fake, await self._fake.probe(report))


class _NoLimits:
    def __getattr__(self, name):
        return lambda *_: None


class FakeDaemon:
    def __init__(self, home, **settings):
        self.home = Home(home)
        self.host = Host()
        self._settings = DaemonSettings(disk_reserve_mib=0, warm_pool=0, **settings)

    async def start(self):
        self.host.faults.revive()
        self.store = _Store(self.home.database, self.host.faults)
        runtimes = _Runtimes(self._settings, self.home, self.host)
        events = Events()
        self._supervisor = supervisor = Supervisor()
        await supervisor.open()
        deployment = Deployment(Blobs(self.home.blobs), Admission(self._settings, events))
        tenancy = Tenancy({PROJECT.id: PROJECT}, _NoLimits(), lambda _: [], lambda _: asyncio.sleep(0, {}))
        vault = Vault(self.home.secrets_key)
        self.core = Workspaces(
            self.home, self._settings, self.store, runtimes, vault, events, supervisor, deployment, tenancy
        )
        await self.core.load()
        await self.core.recovery.reconcile()
        for name, loop in self.core.loops.items():
            supervisor.start(name, loop)

    async def stop(self):
        """Stop the daemon, and return what could not be saved."""
        failures = (await self.core.shutdown.suspend_everything()).failures
        await self._supervisor.close()
        await self.core.shutdown.close()
        self.store.close()
        return failures

    async def crash(self):
        """End the daemon at once. The machines run on, and see their links cut."""
        self.host.faults.crashed.set()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.get_running_loop().wait_for_threads()
        for process in self.host.running():
            process.hang_up()
            process.limit = None
            process.is_at_limit = False
        self.store.close()

    async def find(self, key):
        return await self.core.lifecycle.find_living(PROJECT.id, key)

    async def stored(self):
        return await self.store.find(WorkspaceRecord, deleted_at=None)

    async def operations_of(self, workspace):
        return await self.store.find(OperationRecord, workspace_id=workspace.id)

    async def request(self, name, workspace, idempotency_key, argument=None):
        """Make a lifecycle request as its route does, and return the outcome."""
        core = self.core
        attempt = Attempt(PROJECT.id, idempotency_key, name)
        if workspace:
            workspace = await core.registry.get(PROJECT.id, workspace)
        requests = {
            "open": lambda: core.opens.open(OPENER, argument, None, attempt),
            "suspend": lambda: core.lifecycle.suspend(workspace, attempt),
            "resume": lambda: core.lifecycle.resume(workspace, attempt),
            "delete": lambda: core.lifecycle.delete(workspace, attempt),
            "fork": lambda: core.forks.fork(workspace, argument, attempt),
            "checkpoint": lambda: core.lifecycle.checkpoint(workspace, argument, attempt),
            "rollback": lambda: core.lifecycle.roll_back(workspace, argument, attempt),
            "reset": lambda: core.lifecycle.reset(workspace, attempt),
            "resize": lambda: core.lifecycle.resize(workspace, argument, attempt),
        }
        return await core.dispatcher.once(attempt, requests[name])

    async def set_labels(self, workspace, labels):
        await self.core.policies.set_labels(workspace, labels)

    async def write(self, workspace, path, text):
        async def content():
            yield text.encode()

        options = {"mode": None, "create_parents": False, "append": False, "key": None}
        await self.core.files.write(workspace, path, content(), **options)

    async def run(self, workspace, request):
        return await self.core.commands.run(workspace, request)

    async def checkpoints(self, workspace):
        return await self.core.checkpoints.of(workspace)

    def most_memory_mib(self):
        """Return what the machines could take together before any of them is stopped."""
        admission = self.core.admission
        most = 0
        for workspace, size in admission.promised.items():
            process = self.host.process_in(workspace.folder)
            if admission.is_shrunk(workspace):
                assert process.is_frozen or process.is_at_limit
                most += process.mib
            elif workspace in admission.uses and process.limit and process.limit.stop_at:
                most += process.limit.mib
            elif workspace in admission.uses and process.is_frozen:
                most += admission.uses[workspace].counted_mib
            else:
                most += size
        return most

    def promised(self):
        return {workspace.id for workspace in self.core.admission.promised}
