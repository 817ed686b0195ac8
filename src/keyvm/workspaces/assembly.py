"""The parts of the core, put together. Each part is given only the parts that it needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from keyvm.common.events import Events
from keyvm.common.home import Home, cache_folder, settings_folder
from keyvm.common.settings import DaemonSettings
from keyvm.resources.egress.authority import Authority
from keyvm.resources.secrets.catalog import Secrets
from keyvm.resources.secrets.vault import Vault
from keyvm.resources.templates.catalog import Catalog
from keyvm.resources.templates.sources import Sources
from keyvm.resources.volumes.catalog import VolumeLocator, Volumes
from keyvm.runtimes.choice import Runtimes
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import ProjectRecord
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.bursts.service import Bursts
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.code import Code
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.calls.files import Files
from keyvm.workspaces.calls.git import Git
from keyvm.workspaces.calls.observation import Observation
from keyvm.workspaces.calls.terminals import Terminals
from keyvm.workspaces.calls.tunnels import Tunnels
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config.environment import AccountVariables, Environment
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.browser import Browser
from keyvm.workspaces.desktop.helpers import Helpers
from keyvm.workspaces.desktop.installer import Installer
from keyvm.workspaces.desktop.service import Desktop
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.machine.host import Host
from keyvm.workspaces.machine.templates import TemplateMachines
from keyvm.workspaces.monitors.compression import keep_compressing
from keyvm.workspaces.monitors.disk_guard import DiskGuard
from keyvm.workspaces.monitors.expiry import Expiry
from keyvm.workspaces.monitors.fork_bombs import ForkBombMonitor
from keyvm.workspaces.monitors.gauges import Gauges
from keyvm.workspaces.monitors.growth import GrowthMonitor
from keyvm.workspaces.monitors.host_changes import HostChanges
from keyvm.workspaces.monitors.idle import IdleMonitor
from keyvm.workspaces.monitors.quotas import Quotas
from keyvm.workspaces.operations.base import Toolbox
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.operations.runner import OperationRunner
from keyvm.workspaces.operations.startup import Startups
from keyvm.workspaces.recovery import Recovery
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.fork import ForkRequests
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.requests.open import OpenRequests
from keyvm.workspaces.requests.policies import Policies
from keyvm.workspaces.requests.volumes import VolumeRequests
from keyvm.workspaces.scratch.machines import Scratch
from keyvm.workspaces.scratch.pool import Pool
from keyvm.workspaces.shutdown import Shutdown
from keyvm.workspaces.tasks import Supervisor, Tasks


@dataclass(frozen=True)
class Deployment:
    """A cluster's node differs from a single host in these parts. The defaults are a single host's."""

    blobs: Blobs
    admission: Admission
    backend: Backend = field(default_factory=Backend)
    locator: VolumeLocator = field(default_factory=VolumeLocator)
    make_registry: Callable[[Host], Registry] = Registry
    keeps_a_spare: bool = True


@dataclass(frozen=True)
class Tenancy:
    """The core asks these of the features above it, which it does not know."""

    projects: Mapping[str, ProjectRecord]
    limits: Limits
    exposed_ports: Callable[[WorkspaceController], list[int]]
    account_variables: AccountVariables


class Workspaces:
    """This only holds the parts, for the routes and for the code that assembles a daemon."""

    def __init__(
        self,
        home: Home,
        settings: DaemonSettings,
        store: Store,
        runtimes: Runtimes,
        vault: Vault,
        events: Events,
        supervisor: Supervisor,
        deployment: Deployment,
        tenancy: Tenancy,
    ) -> None:
        tasks = Tasks()
        limits = tenancy.limits
        self.runtimes = runtimes
        self.blobs = deployment.blobs
        self.backend = backend = deployment.backend
        self.admission = admission = deployment.admission
        host_mib = admission.budget_mib

        self.secrets = secrets = Secrets(store, vault)
        self.volumes = volumes = Volumes(store, home.volumes, deployment.locator)
        self.catalog = catalog = Catalog(store)
        self.sources = Sources(home.root, runtimes.images_folder, cache_folder(), backend.download_images)
        self.egress = egress = Egress(tasks, events, secrets, Authority(home.authority), tenancy.projects)
        private = [home.root, cache_folder(), settings_folder()]
        private += [folder.resolve() for folder in private]
        host = Host(store, runtimes, backend, admission, egress, events, tasks, home.machines, private)
        self.registry = registry = deployment.make_registry(host)
        self.checkpoints = checkpoints = Checkpoints(store, home.checkpoints)
        self.environment = environment = Environment(
            store, registry, catalog, secrets, tenancy.account_variables
        )

        self.access = access = Access(limits, backend, events, tasks)
        self.commands = commands = Commands(access, environment, backend)
        self.terminals = Terminals(access, commands)
        self.git = Git(commands)
        self.files = Files(access)
        self.observation = Observation(access, events)
        installer = Installer(catalog, access, commands, supervisor, runtimes.downloads)
        self.code = Code(access, commands, installer)
        helpers = Helpers(access, installer)
        self.browser = Browser(helpers)
        self.desktop = Desktop(registry, catalog, access, helpers)

        self.operations = index = OperationIndex(store)
        tools = Toolbox(host, registry, index, TemplateMachines(host, catalog, self.sources), checkpoints)
        runner = OperationRunner(tools, Startups(catalog, access.send, environment.variables))
        self.dispatcher = dispatcher = Dispatcher(store, events, registry, index, runner)
        self.lifecycle = lifecycle = Lifecycle(dispatcher, registry, index, checkpoints, limits, host_mib)
        self.scratch = scratch = Scratch(store, registry, dispatcher, tasks)
        spares = int(deployment.keeps_a_spare) if settings.warm_pool is None else settings.warm_pool
        pool = Pool(
            spares,
            settings.warm_pool is None,
            store,
            self.sources,
            catalog,
            egress,
            admission,
            events,
            dispatcher,
            scratch,
        )
        self.attachments = attachments = VolumeRequests(store, registry, volumes, lifecycle)
        self.opens = OpenRequests(
            registry,
            dispatcher,
            limits,
            lifecycle,
            egress,
            catalog,
            environment,
            attachments,
            runtimes,
            pool,
            host_mib,
            private,
        )
        self.forks = ForkRequests(
            registry, dispatcher, lifecycle, limits, index, runner, checkpoints, tasks, host_mib
        )
        self.policies = Policies(events, access)
        self.tunnels = Tunnels(access, lifecycle, self.desktop)
        self.bursts = Bursts(
            store, self.blobs, events, dispatcher, lifecycle, access, commands, scratch, host_mib
        )

        self.idle = IdleMonitor(settings, lifecycle, events, supervisor, tenancy.exposed_ports)
        self.expiry = Expiry(
            settings.session_idle_seconds,
            store,
            registry,
            dispatcher,
            lifecycle,
            self.idle,
            checkpoints,
            tenancy.projects,
            tasks,
        )
        self.gauges = Gauges(store, registry, admission)
        # These five subscribe to events, and nothing else refers to them.
        Quotas(volumes, events, supervisor)
        DiskGuard(settings.disk_reserve_mib, home.root, lifecycle, events, tasks, supervisor)
        ForkBombMonitor(events, supervisor)
        GrowthMonitor(admission, events, tasks, egress.has_connections)
        HostChanges(events, supervisor, private)
        self.loops = {
            "expiry": self.expiry.keep_sweeping,
            "compression": lambda: keep_compressing(store, registry, settings.compress_after_seconds),
        }

        self.recovery = Recovery(store, events, tasks, admission, registry, runner, self.bursts, scratch)
        self.shutdown = Shutdown(host, registry, dispatcher, lifecycle, runner, scratch, pool)

    async def load(self) -> None:
        self.registry.machines.mkdir(exist_ok=True)
        for part in (self.secrets, self.volumes, self.catalog):
            await part.load()
