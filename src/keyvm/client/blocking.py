"""The blocking client. Each method runs its asynchronous twin on one background event loop."""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from keyvm.client.api import AsyncClient
from keyvm.client.config import ClientConfig, Overrides
from keyvm.client.resources.approvals import AsyncApprovals, AsyncLogins
from keyvm.client.resources.browser import AsyncBrowser
from keyvm.client.resources.code import AsyncCode
from keyvm.client.resources.commands import AsyncCommands
from keyvm.client.resources.computer import AsyncComputer
from keyvm.client.resources.events import AsyncEvents
from keyvm.client.resources.file_first import AsyncExecutions, AsyncRevisions
from keyvm.client.resources.files import AsyncFiles
from keyvm.client.resources.git import AsyncGit
from keyvm.client.resources.ports import AsyncPorts
from keyvm.client.resources.secrets import AsyncSecrets
from keyvm.client.resources.templates import AsyncTemplates
from keyvm.client.resources.terminals import AsyncProcesses, AsyncTerminals
from keyvm.client.resources.volumes import AsyncVolumes
from keyvm.client.workspace import AsyncWorkspace
from keyvm.models.workspaces import Operation, WorkspaceView

A = TypeVar("A")
R = TypeVar("R")
P = ParamSpec("P")

_CLEANUP_SECONDS = 5
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def _background_loop() -> asyncio.AbstractEventLoop:
    # Loops are kept by process id, because a forked child inherits the loop without its thread.
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="keyvm-client", daemon=True).start()
        return _loops[os.getpid()]


def _run(call: Callable[[], Awaitable[R]]) -> R:
    cleaned_up = threading.Event()

    async def run() -> R:
        try:
            return await call()
        finally:
            cleaned_up.set()

    future = asyncio.run_coroutine_threadsafe(run(), _background_loop())
    try:
        return future.result()
    finally:
        # After Ctrl-C, the call must be able to stop its command before this process exits.
        if future.cancel():
            cleaned_up.wait(_CLEANUP_SECONDS)


class _Twin(Generic[A]):
    def __init__(self, twin: A) -> None:
        self._twin = twin


def _blocking(method: Callable[Concatenate[A, P], Awaitable[R]]) -> Callable[Concatenate[_Twin[A], P], R]:
    @functools.wraps(method)
    def call(self: _Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _run(lambda: method(self._twin, *args, **kwargs))

    return call


def _blocking_handle(
    method: Callable[Concatenate[A, P], Awaitable[AsyncWorkspace]],
) -> Callable[Concatenate[_Twin[A], P], "Workspace"]:
    @functools.wraps(method)
    def call(self: _Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> "Workspace":
        return Workspace(_run(lambda: method(self._twin, *args, **kwargs)))

    return call


def _blocking_handles(
    method: Callable[Concatenate[A, P], Awaitable[list[AsyncWorkspace]]],
) -> Callable[Concatenate[_Twin[A], P], list["Workspace"]]:
    @functools.wraps(method)
    def call(self: _Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> list["Workspace"]:
        return list(map(Workspace, _run(lambda: method(self._twin, *args, **kwargs))))

    return call


class Commands(_Twin[AsyncCommands]):
    run = _blocking(AsyncCommands.run)
    stream = _blocking(AsyncCommands.stream)
    start = _blocking(AsyncCommands.start)
    list = _blocking(AsyncCommands.list)
    running = _blocking(AsyncCommands.running)
    get = _blocking(AsyncCommands.get)
    read = _blocking(AsyncCommands.read)
    follow = _blocking(AsyncCommands.follow)
    write_stdin = _blocking(AsyncCommands.write_stdin)
    cancel = _blocking(AsyncCommands.cancel)
    signal = _blocking(AsyncCommands.signal)


class Code(_Twin[AsyncCode]):
    run = _blocking(AsyncCode.run)
    contexts = _blocking(AsyncCode.contexts)
    close = _blocking(AsyncCode.close)


class Events(_Twin[AsyncEvents]):
    read = _blocking(AsyncEvents.read)
    follow = _blocking(AsyncEvents.follow)


class Files(_Twin[AsyncFiles]):
    read = _blocking(AsyncFiles.read)
    write = _blocking(AsyncFiles.write)
    upload = _blocking(AsyncFiles.upload)
    download = _blocking(AsyncFiles.download)
    picture = _blocking(AsyncFiles.picture)
    link = _blocking(AsyncFiles.link)
    watch = _blocking(AsyncFiles.watch)
    stat = _blocking(AsyncFiles.stat)
    list = _blocking(AsyncFiles.list)
    search = _blocking(AsyncFiles.search)
    edit = _blocking(AsyncFiles.edit)
    remove = _blocking(AsyncFiles.remove)
    make_folder = _blocking(AsyncFiles.make_folder)
    move = _blocking(AsyncFiles.move)
    read_sealed = _blocking(AsyncFiles.read_sealed)
    changes = _blocking(AsyncFiles.changes)


class Terminals(_Twin[AsyncTerminals]):
    open = _blocking(AsyncTerminals.open)
    get = _blocking(AsyncTerminals.get)
    send = _blocking(AsyncTerminals.send)
    resize = _blocking(AsyncTerminals.resize)
    read = _blocking(AsyncTerminals.read)
    follow = _blocking(AsyncTerminals.follow)
    close = _blocking(AsyncTerminals.close)


class Processes(_Twin[AsyncProcesses]):
    list = _blocking(AsyncProcesses.list)
    signal = _blocking(AsyncProcesses.signal)


class Git(_Twin[AsyncGit]):
    clone = _blocking(AsyncGit.clone)
    status = _blocking(AsyncGit.status)
    commit = _blocking(AsyncGit.commit)


class Browser(_Twin[AsyncBrowser]):
    screenshot = _blocking(AsyncBrowser.screenshot)
    content = _blocking(AsyncBrowser.content)
    fill = _blocking(AsyncBrowser.fill)


class Computer(_Twin[AsyncComputer]):
    act = _blocking(AsyncComputer.act)
    screenshot = _blocking(AsyncComputer.screenshot)
    status = _blocking(AsyncComputer.status)
    start = _blocking(AsyncComputer.start)
    stop = _blocking(AsyncComputer.stop)
    stream = _blocking(AsyncComputer.stream)
    stop_stream = _blocking(AsyncComputer.stop_stream)


class Ports(_Twin[AsyncPorts]):
    listening = _blocking(AsyncPorts.listening)
    expose = _blocking(AsyncPorts.expose)
    list = _blocking(AsyncPorts.list)
    close = _blocking(AsyncPorts.close)
    link = _blocking(AsyncPorts.link)
    token = _blocking(AsyncPorts.token)
    create_callback = _blocking(AsyncPorts.create_callback)
    revoke_callback = _blocking(AsyncPorts.revoke_callback)


class Executions(_Twin[AsyncExecutions]):
    run = _blocking(AsyncExecutions.run)
    get = _blocking(AsyncExecutions.get)


class Revisions(_Twin[AsyncRevisions]):
    list = _blocking(AsyncRevisions.list)
    diff = _blocking(AsyncRevisions.diff)
    restore = _blocking(AsyncRevisions.restore)


class Templates(_Twin[AsyncTemplates]):
    list = _blocking(AsyncTemplates.list)
    get = _blocking(AsyncTemplates.get)
    recipe = _blocking(AsyncTemplates.recipe)
    languages = _blocking(AsyncTemplates.languages)
    publish = _blocking(AsyncTemplates.publish)
    set_computer_use = _blocking(AsyncTemplates.set_computer_use)
    delete = _blocking(AsyncTemplates.delete)
    build = _blocking(AsyncTemplates.build)
    check = _blocking(AsyncTemplates.check)
    builds = _blocking(AsyncTemplates.builds)
    cancel = _blocking(AsyncTemplates.cancel)
    wait = _blocking(AsyncTemplates.wait)


class Volumes(_Twin[AsyncVolumes]):
    open = _blocking(AsyncVolumes.open)
    list = _blocking(AsyncVolumes.list)
    get = _blocking(AsyncVolumes.get)
    delete = _blocking(AsyncVolumes.delete)


class Secrets(_Twin[AsyncSecrets]):
    list = _blocking(AsyncSecrets.list)
    set = _blocking(AsyncSecrets.set)
    delete = _blocking(AsyncSecrets.delete)


class Approvals(_Twin[AsyncApprovals]):
    request = _blocking(AsyncApprovals.request)
    get = _blocking(AsyncApprovals.get)
    waiting = _blocking(AsyncApprovals.waiting)
    policy = _blocking(AsyncApprovals.policy)
    activity = _blocking(AsyncApprovals.activity)
    answer = _blocking(AsyncApprovals.answer)
    set_policy = _blocking(AsyncApprovals.set_policy)


class Logins(_Twin[AsyncLogins]):
    list = _blocking(AsyncLogins.list)
    entry_link = _blocking(AsyncLogins.entry_link)


class Workspace(_Twin[AsyncWorkspace]):
    """The blocking form of `AsyncWorkspace`."""

    def __init__(self, twin: AsyncWorkspace) -> None:
        super().__init__(twin)
        self.id = twin.id
        self.key = twin.key
        self.created = twin.created
        self.commands = Commands(twin.commands)
        self.notice = twin.notice
        self.code = Code(twin.code)
        self.files = Files(twin.files)
        self.terminals = Terminals(twin.terminals)
        self.processes = Processes(twin.processes)
        self.git = Git(twin.git)
        self.ports = Ports(twin.ports)
        self.browser = Browser(twin.browser)
        self.computer = Computer(twin.computer)
        self.executions = Executions(twin.executions)
        self.revisions = Revisions(twin.revisions)

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def view(self) -> WorkspaceView:
        return self._twin.view

    @property
    def operation(self) -> Operation | None:
        return self._twin.operation

    refresh = _blocking(AsyncWorkspace.refresh)
    suspend = _blocking(AsyncWorkspace.suspend)
    suspend_when_idle = _blocking(AsyncWorkspace.suspend_when_idle)
    cancel_suspend_when_idle = _blocking(AsyncWorkspace.cancel_suspend_when_idle)
    resume = _blocking(AsyncWorkspace.resume)
    fork = _blocking_handle(AsyncWorkspace.fork)
    delete = _blocking(AsyncWorkspace.delete)
    fork_many = _blocking_handles(AsyncWorkspace.fork_many)
    close = _blocking(AsyncWorkspace.close)
    resize = _blocking(AsyncWorkspace.resize)
    checkpoint = _blocking(AsyncWorkspace.checkpoint)
    checkpoints = _blocking(AsyncWorkspace.checkpoints)
    delete_checkpoint = _blocking(AsyncWorkspace.delete_checkpoint)
    rollback = _blocking(AsyncWorkspace.rollback)
    reset = _blocking(AsyncWorkspace.reset)
    upgrade = _blocking(AsyncWorkspace.upgrade)
    set_labels = _blocking(AsyncWorkspace.set_labels)
    set_idle_policy = _blocking(AsyncWorkspace.set_idle_policy)
    set_retention = _blocking(AsyncWorkspace.set_retention)
    set_computer_use = _blocking(AsyncWorkspace.set_computer_use)
    idle = _blocking(AsyncWorkspace.idle)
    metrics = _blocking(AsyncWorkspace.metrics)
    keepalive = _blocking(AsyncWorkspace.keepalive)
    wake_hint = _blocking(AsyncWorkspace.wake_hint)
    egress = _blocking(AsyncWorkspace.egress)
    set_egress = _blocking(AsyncWorkspace.set_egress)
    request_host = _blocking(AsyncWorkspace.request_host)
    secrets = _blocking(AsyncWorkspace.secrets)
    set_secrets = _blocking(AsyncWorkspace.set_secrets)
    attach = _blocking(AsyncWorkspace.attach)
    detach = _blocking(AsyncWorkspace.detach)
    save_as_template = _blocking(AsyncWorkspace.save_as_template)
    operations = _blocking(AsyncWorkspace.operations)
    agent_sessions = _blocking(AsyncWorkspace.agent_sessions)


class Client(_Twin[AsyncClient]):
    """The blocking form of `AsyncClient`. Threads may share a client."""

    def __init__(self, config: ClientConfig | None = None, **overrides: Unpack[Overrides]) -> None:
        super().__init__(AsyncClient(config, **overrides))
        self.templates = Templates(self._twin.templates)
        self.volumes = Volumes(self._twin.volumes)
        self.secrets = Secrets(self._twin.secrets)
        self.approvals = Approvals(self._twin.approvals)
        self.events = Events(self._twin.events)
        self.logins = Logins(self._twin.logins)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    open = _blocking_handle(AsyncClient.open)
    get = _blocking_handle(AsyncClient.get)
    get_by_id = _blocking_handle(AsyncClient.get_by_id)
    list_workspaces = _blocking(AsyncClient.list_workspaces)
    get_operation = _blocking(AsyncClient.get_operation)
    wait_for_operation = _blocking(AsyncClient.wait_for_operation)
    suspend_progress = _blocking(AsyncClient.suspend_progress)
    cancel_suspend = _blocking(AsyncClient.cancel_suspend)
    me = _blocking(AsyncClient.me)
    set_egress_ceiling = _blocking(AsyncClient.set_egress_ceiling)
    usage_summary = _blocking(AsyncClient.usage_summary)
    usage = _blocking(AsyncClient.usage)
    seats = _blocking(AsyncClient.seats)
    send_feedback = _blocking(AsyncClient.send_feedback)
    features = _blocking(AsyncClient.features)
    agent_accounts = _blocking(AsyncClient.agent_accounts)
    decide = _blocking(AsyncClient.decide)
    client_versions = _blocking(AsyncClient.client_versions)
    daemon_status = _blocking(AsyncClient.daemon_status)
    storage = _blocking(AsyncClient.storage)
    prune = _blocking(AsyncClient.prune)
    export_workspace = _blocking(AsyncClient.export_workspace)
    import_workspace = _blocking(AsyncClient.import_workspace)
    backup = _blocking(AsyncClient.backup)
    stop_daemon = _blocking(AsyncClient.stop_daemon)
