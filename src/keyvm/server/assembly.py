"""The daemon's parts put together, as a single host has them. A cluster's node replaces some."""

import contextlib
import os
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI
from starlette.types import ASGIApp

from keyvm.common.errors import invalid_setting
from keyvm.common.events import Events
from keyvm.common.home import Home
from keyvm.common.settings import DaemonSettings
from keyvm.features.accounts.service import Accounts
from keyvm.features.accounts.tokens import Tokens
from keyvm.features.backup.service import BackupService
from keyvm.features.billing.customers import Customers
from keyvm.features.billing.ledger import Ledger
from keyvm.features.billing.limits import PlanLimits
from keyvm.features.billing.machines import MachineMeter
from keyvm.features.billing.plans import Plans
from keyvm.features.billing.service import Billing
from keyvm.features.billing.storage import DiskMeter, StorageMeter
from keyvm.features.builds.builder import Builder
from keyvm.features.builds.service import Builds
from keyvm.features.consent import Consent
from keyvm.features.decisions.service import Decider
from keyvm.features.events.log import EventLog
from keyvm.features.events.sources import EventSources
from keyvm.features.file_first.executions import Executions
from keyvm.features.file_first.nodes import Trees
from keyvm.features.file_first.revisions import Revisions
from keyvm.features.gc.leftovers import remove_leftovers
from keyvm.features.gc.prune import GarbageCollector
from keyvm.features.ports.exposures import Exposures
from keyvm.features.ports.server import PortServer
from keyvm.features.removals import Removals
from keyvm.features.sandboxes.service import Sandboxes
from keyvm.resources.secrets.agent_accounts import AgentAccountCatalog
from keyvm.resources.secrets.vault import Vault
from keyvm.runtimes.choice import Runtimes
from keyvm.server.api.context import Services
from keyvm.server.listeners import Listeners
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.sqlite import SqliteStore
from keyvm.workspaces.assembly import Deployment, Tenancy, Workspaces
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.tasks import Supervisor


class Assembly:
    services: Services
    is_alone = True

    def __init__(
        self,
        stack: contextlib.AsyncExitStack,
        home: Home,
        settings: DaemonSettings,
        exit: Callable[[], object],
    ) -> None:
        self.stack = stack
        self.home = home
        self.settings = settings
        self.exit = exit
        self.runtimes = Runtimes(settings, home)
        self.events = Events()
        self.supervisor = Supervisor()
        self.vault = Vault(settings.secrets_key_file or home.secrets_key)

    async def start(self, plans: Plans, listeners: Listeners) -> None:
        if self.home.node_mark.exists():
            message = f"{self.home.root} belongs to a cluster's node."
            raise invalid_setting(message, "Run `keyvm cluster node`, or set KEYVM_API_URL.")
        store = self.stack.enter_context(contextlib.closing(SqliteStore(self.home.database)))
        await self.recover(store, plans, listeners)
        await self.start_loops()

    async def recover(self, store: SqliteStore, plans: Plans, listeners: Listeners) -> None:
        await store.migrate()
        deployment = Deployment(Blobs(self.home.blobs), Admission(self.settings, self.events))
        await self.load(store, deployment, plans, listeners)
        self.stack.push_async_callback(self.supervisor.close)
        await self.services.executions.load()
        await self.services.workspaces.recovery.reconcile()

    async def load(self, store: Store, deployment: Deployment, plans: Plans, listeners: Listeners) -> None:
        home = self.home
        settings = self.settings
        events = self.events
        await self.supervisor.open()
        self.stack.push_async_callback(self.supervisor.close)
        await self.vault.load()
        accounts = Accounts(store, settings, await Tokens.load(store), events, await self.internal_secret())
        await accounts.load(home.api_key if self.is_alone else None)
        directory = accounts.directory
        ledger = Ledger(store, directory)
        customers = Customers(accounts, ledger, plans, events)
        limits = PlanLimits(directory, customers, events, self.at_work_elsewhere)
        exposures = Exposures(store, accounts, events, listeners.ports.url_pattern)
        await exposures.load()
        agent_accounts = AgentAccountCatalog(store, self.vault, directory.projects)

        event_log = EventLog(store)
        EventSources(event_log, events, self.supervisor)
        self.stack.push_async_callback(event_log.flush_last)

        tenancy = Tenancy(directory.projects, limits, exposures.ports_of, agent_accounts.variables)
        core = Workspaces(
            home, settings, store, self.runtimes, self.vault, events, self.supervisor, deployment, tenancy
        )
        self.stack.push_async_callback(core.shutdown.close)
        await core.load()

        revisions = Revisions(store, Trees(core.blobs))
        executions = Executions(
            store,
            core.blobs,
            revisions,
            core.environment,
            core.commands,
            core.scratch,
            core.dispatcher,
            limits,
            events,
            home.checkouts,
        )
        machines = MachineMeter(ledger, core.admission, events)
        storage = self.storage_meter(store, ledger, core, revisions)
        billing = Billing(
            store, accounts, ledger, customers, limits, machines, storage, core.admission, core.lifecycle
        )
        await billing.load()
        gc = GarbageCollector(
            home,
            store,
            self.runtimes,
            core.blobs,
            core.volumes,
            core.registry,
            core.operations,
            core.checkpoints,
            executions,
            self.is_alone,
        )
        backups = BackupService(home, store, core, gc.lock)
        await backups.staging.clear()
        await remove_leftovers(home, self.runtimes, core.blobs)
        decider = Decider(settings, accounts.throttle)
        self.stack.push_async_callback(decider.close)
        consent = Consent(store, self.vault, accounts, agent_accounts, core.browser)
        self.services = Services(
            accounts,
            billing,
            core,
            exposures,
            event_log,
            Sandboxes(store, self.vault, accounts, core.registry, core.lifecycle, events),
            self._builds(store, core, limits),
            revisions,
            executions,
            gc,
            backups,
            consent,
            Removals(store, accounts, consent, core),
            decider,
            f"http://127.0.0.1:{listeners.local.getsockname()[1]}",
            settings.public_url,
            self.exit,
        )

    def _builds(self, store: Store, core: Workspaces, limits: PlanLimits) -> Builds:
        host_mib = core.admission.budget_mib
        make_builder = partial(
            Builder,
            store,
            core.blobs,
            core.sources,
            core.runtimes,
            core.registry,
            core.operations,
            core.checkpoints,
            core.scratch,
            core.access,
            core.commands,
            core.egress,
            host_mib,
            self.home.staging,
        )
        return Builds(
            store,
            core.blobs,
            core.catalog,
            core.runtimes,
            core.backend,
            core.registry,
            core.checkpoints,
            core.dispatcher,
            core.lifecycle,
            limits,
            core.access,
            core.scratch,
            make_builder,
            host_mib,
            self.home.build_logs,
            self.events,
        )

    async def internal_secret(self) -> bytes:
        """Return the secret from which the hosted MCP server's internal keys are derived."""
        return os.urandom(32)

    def at_work_elsewhere(self, organization_id: str) -> int:
        return 0

    def storage_meter(
        self, store: Store, ledger: Ledger, core: Workspaces, revisions: Revisions
    ) -> StorageMeter:
        return DiskMeter(store, ledger, core.volumes, self.events, core.registry, core.checkpoints, revisions)

    async def start_loops(self) -> None:
        services = self.services
        for name, loop in services.workspaces.loops.items():
            self.supervisor.start(name, loop)
        services.billing.start(self.supervisor)
        self.supervisor.start("audit log", services.accounts.audit.flush_periodically)
        self.supervisor.start("keys' uses", services.accounts.keys.keep_storing_uses)
        self.stack.push_async_callback(services.accounts.keys.store_uses)
        self.supervisor.start("events", services.events.keep_storing)
        self.supervisor.start("sandboxes", services.sandboxes.keep_ending)
        # These run in the opposite order, so what the loops have left is stored after they have ended.
        for last_step in (services.accounts.audit.flush, services.billing.flush, self.supervisor.close):
            self.stack.push_async_callback(last_step)
        await services.builds.resume_unfinished()

    async def front(self, app: FastAPI) -> ASGIApp:
        """Return the application that takes requests. A cluster's node puts its router in front."""
        return app

    def port_server(self) -> PortServer:
        return PortServer(
            self.services.exposures, self.services.workspaces.registry, self.services.workspaces.tunnels
        )

    async def stop(self) -> None:
        await self.services.workspaces.shutdown.suspend_everything()
