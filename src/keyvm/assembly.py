"""The daemon's parts put together, as a single host has them. A cluster's node replaces some."""

import contextlib
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI
from starlette.types import ASGIApp

from keyvm.accounts.service import Accounts
from keyvm.accounts.tokens import Tokens
from keyvm.api.context import Services
from keyvm.billing.ledger import Ledger
from keyvm.billing.plans import Plans
from keyvm.billing.service import Billing
from keyvm.billing.storage import StorageMeter
from keyvm.builds.service import Builds
from keyvm.consent import Consent
from keyvm.decisions.service import Decider
from keyvm.errors import invalid_setting
from keyvm.file_first.executions import Executions
from keyvm.file_first.nodes import Trees
from keyvm.file_first.revisions import Revisions
from keyvm.home import Home
from keyvm.housekeeping.leftovers import remove_leftovers
from keyvm.housekeeping.pruning import Housekeeping
from keyvm.listening import Listeners
from keyvm.moving.service import Moving
from keyvm.ports.exposures import Exposures
from keyvm.ports.server import PortServer
from keyvm.runtimes.choice import Runtimes
from keyvm.settings import DaemonSettings
from keyvm.store.database import Store
from keyvm.store.sqlite import SqliteStore
from keyvm.workspaces.assembly import Seams, Workspaces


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

    async def start(self, plans: Plans, listeners: Listeners) -> None:
        if self.home.node_mark.exists():
            message = f"{self.home.root} belongs to a cluster's node."
            raise invalid_setting(message, "Run `keyvm cluster node`, or set KEYVM_API_URL.")
        store = self.stack.enter_context(contextlib.closing(SqliteStore(self.home.database)))
        await self.wake_from(store, plans, listeners)
        await self.begin_rounds()

    async def wake_from(self, store: SqliteStore, plans: Plans, listeners: Listeners) -> None:
        await store.migrate()
        seams = Seams.of_one_host(self.home, self.settings, store, self.runtimes)
        await self.load(store, seams, plans, listeners)
        await self.services.executions.load()
        await self.services.workspaces.reconcile()

    async def load(self, store: Store, seams: Seams, plans: Plans, listeners: Listeners) -> None:
        home, settings = self.home, self.settings
        accounts = Accounts(store, settings, await Tokens.load(store))
        await accounts.load(home.api_key if self.is_alone else None)
        workspaces = Workspaces(home, settings, store, self.runtimes, accounts.directory.projects, seams)
        self.stack.push_async_callback(workspaces.close)
        await workspaces.load()
        exposures = Exposures(store, accounts, listeners.ports.url_pattern)
        await exposures.load()
        workspaces.idling.exposed_ports = exposures.ports_of
        workspaces.lifecycle.on_deleted.append(exposures.close_all)
        builds, revisions = (
            Builds(store, workspaces, home.build_logs),
            Revisions(store, Trees(workspaces.blobs)),
        )
        executions = Executions(store, workspaces, revisions, home.checkouts)
        workspaces.performer.before_delete.append(executions.forget)
        billing = Billing(
            store, accounts, workspaces, plans, partial(self.storage_meter, store, workspaces, revisions)
        )
        await billing.load()
        housekeeping = Housekeeping(home, store, workspaces, executions, self.is_alone)
        moving = Moving(home, store, workspaces, housekeeping.lock)
        await moving.staging.clear()
        await remove_leftovers(home, self.runtimes, workspaces.blobs)
        consent = Consent(store, workspaces.vault, accounts, workspaces.browser)
        workspaces.environment.account_variables = consent.agent_accounts.variables
        decider = Decider(settings, accounts.throttle)
        self.stack.push_async_callback(decider.close)
        self.services = Services(
            accounts,
            billing,
            workspaces,
            exposures,
            builds,
            revisions,
            executions,
            housekeeping,
            moving,
            consent,
            decider,
            f"http://127.0.0.1:{listeners.local.getsockname()[1]}",
            settings.public_url,
            self.exit,
        )

    def storage_meter(
        self, store: Store, workspaces: Workspaces, revisions: Revisions, ledger: Ledger
    ) -> StorageMeter:
        return StorageMeter(store, ledger, workspaces, revisions)

    async def begin_rounds(self) -> None:
        self.services.workspaces.begin_rounds()
        await self.stack.enter_async_context(self.services.billing.running())
        await self.services.builds.go_on()

    async def front(self, app: FastAPI) -> ASGIApp:
        """What takes the requests."""
        return app

    def port_server(self) -> PortServer:
        return PortServer(self.services.exposures, self.services.workspaces)

    async def stop(self) -> None:
        await self.services.workspaces.suspend_everything()
