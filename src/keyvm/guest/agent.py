"""The agent routes each stream that the host opens to the handler of its method."""

import asyncio
import contextlib
import functools
import os
import traceback
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from keyvm.guest import identity, pipes, process_table, root_disk, timeouts, volumes
from keyvm.guest.activity import Activity
from keyvm.guest.commands import Commands
from keyvm.guest.defaults import Defaults
from keyvm.guest.files import Files
from keyvm.guest.helper_processes import Helpers
from keyvm.guest.host_changes import HostChanges
from keyvm.guest.journal import Journal
from keyvm.guest.memory import Memory
from keyvm.guest.network import inbound
from keyvm.guest.network.service import Network
from keyvm.guest.pictures import read_picture
from keyvm.guest.search import search
from keyvm.guest.services import Services
from keyvm.guest.stand_ins.scripts import StandIns
from keyvm.guest.system import System, own_program
from keyvm.guest.terminals import Terminals
from keyvm.guest.watches import Watches
from keyvm.protocol import desktop, methods
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError
from keyvm.protocol.messages import F, Handler, Message, RefusalError, Request, receive, routes_by, send
from keyvm.protocol.paths import refusal_for

if TYPE_CHECKING:
    from keyvm.guest.kernels.service import Kernels

C = TypeVar("C", bound=methods.Command)


class Agent:
    def __init__(self, system: System, open_stream: Callable[[], Stream]) -> None:
        self._system = system
        self._network = Network(open_stream)
        self._processes = system.processes
        self._defaults = Defaults()
        self._mounts = system.mounts
        self._stand_ins = StandIns(own_program("agent"))
        self._identity = identity.Identity()
        self._files = Files(self._defaults)
        self._calls: set[asyncio.Task[None]] = set()
        self._journal = Journal(self._network.listening_ports)
        self._watches = Watches()
        self._memory = Memory(system.supervisor)
        self._commands = commands = Commands(system, self._defaults, self._memory, self._journal)
        self._activity = Activity(system.supervisor, commands, self._network, self._memory, self._journal)
        commands.on_end = self._activity.watch
        self._host_changes = HostChanges(
            system.file_events, system.supervisor, commands.may_start, self._watches
        )
        terminals = Terminals(commands)
        services = Services(commands, system.supervisor)
        self._helpers = Helpers(commands, self._defaults)
        self._handlers = routes_by(
            "method",
            methods.PING.to(self._ping),
            methods.PAUSE.to(self._pause),
            methods.PREPARE_TO_SAVE.to(self._prepare_to_save),
            methods.WAKE.to(self._wake),
            methods.ACTIVITY.to(self._activity.report),
            methods.MEMORY_WANTED.to(self._memory.take_line),
            methods.RESIZE_CHECK.to(self._memory.make_room),
            methods.RESIZE.to(self._resize),
            methods.CONNECT.to(inbound.connect),
            methods.LISTENING.to(self._network.list_listening),
            methods.PROCESSES_LIST.to(process_table.list_processes),
            methods.PROCESSES_SIGNAL.to(process_table.signal_process),
            methods.PROCESSES_END_CROWDS.to(self._end_crowds),
            methods.TERMINAL_TYPE.to(terminals.type),
            methods.TERMINAL_RESIZE.to(terminals.resize),
            methods.TERMINAL_READ.to(terminals.read),
            methods.EXEC_IDS.to(commands.list_ids),
            methods.EXEC_LIST.to(commands.list_sessions),
            methods.EXEC_RUNNING.to(commands.list_running),
            methods.USAGE.to(self._activity.usage),
            methods.JOURNAL_FETCH.to(self._journal.fetch),
            methods.CELLS_RUN.to(self._with_fresh_mounts(lambda *call: self._kernels.run(*call))),
            methods.CELLS_INTERRUPT.to(lambda *call: self._kernels.interrupt(*call)),
            methods.CONTEXTS_LIST.to(lambda *call: self._kernels.list(*call)),
            methods.CONTEXTS_CLOSE.to(lambda *call: self._kernels.close(*call)),
            methods.EXEC_START.to(self._prepared(commands.start)),
            methods.EXEC_RUN.to(self._prepared(commands.run)),
            methods.EXEC_GET.to(commands.get),
            methods.EXEC_READ.to(commands.read),
            methods.EXEC_OUTPUT.to(self._follow),
            methods.EXEC_STDIN.to(commands.write_stdin),
            methods.EXEC_CANCEL.to(commands.cancel),
            methods.EXEC_SIGNAL.to(commands.send_signal),
            methods.FILES_READ.to(self._with_fresh_mounts(self._files.read)),
            methods.FILES_READ_WHOLE.to(self._with_fresh_mounts(self._files.read_whole)),
            methods.FILES_WALK.to(self._with_fresh_mounts(root_disk.walk)),
            methods.FILES_HASH.to(root_disk.hash_file),
            methods.FILES_WRITE.to(self._with_fresh_mounts(self._files.write)),
            methods.FILES_PATCH.to(self._with_fresh_mounts(self._files.patch)),
            methods.FILES_REMOVE.to(self._with_fresh_mounts(self._files.remove)),
            methods.FILES_STAT.to(self._with_fresh_mounts(self._files.stat)),
            methods.FILES_LIST.to(self._with_fresh_mounts(self._files.list)),
            methods.FILES_SEARCH.to(self._with_fresh_mounts(self._search)),
            methods.FILES_MAKE_FOLDER.to(self._with_fresh_mounts(self._files.make_folder)),
            methods.FILES_MOVE.to(self._with_fresh_mounts(self._files.move)),
            methods.USERS_GET.to(self._files.describe_user),
            methods.FILES_PICTURE.to(self._with_fresh_mounts(self._picture)),
            methods.FILES_ARCHIVE.to(self._with_fresh_mounts(self._archive)),
            methods.FILES_MATCHES.to(self._matches),
            methods.FILES_UNPACK.to(self._with_fresh_mounts(self._unpack)),
            methods.WATCHES_START.to(self._with_fresh_mounts(self._start_watch)),
            methods.WATCHES_READ.to(self._watches.read),
            methods.WATCHES_STOP.to(self._watches.stop),
            methods.SERVICES_START.to(self._prepared(services.start)),
            methods.SERVICES_LOOK.to(services.look),
            methods.SERVICES_OTHERS.to(services.end_others),
            methods.VOLUMES_IN_USE.to(volumes.in_use),
            methods.VOLUMES_STOP_WRITERS.to(volumes.stop_writers),
            methods.MOUNTS_AWAIT_WATCHER.to(self._host_changes.await_watcher),
            methods.MOUNTS_REPLAY.to(self._host_changes.replay),
            methods.LAYERS.to(self._layers),
            methods.PIPES_FIND.to(pipes.find),
            methods.PIPES_MAKE.to(pipes.make),
            methods.HELPERS_CALL.to(self._helpers.call),
            methods.HELPERS_STOP.to(self._helpers.stop),
        )

    def accept(self, stream: Stream) -> None:
        call = asyncio.create_task(self._serve(stream))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        stream.on_end = call.cancel

    async def _serve(self, stream: Stream) -> None:
        with contextlib.closing(stream), contextlib.suppress(LinkDownError, StreamClosedError):
            request = await receive(stream)
            try:
                answer = await self._answer(request, stream)
            except RefusalError as refusal:
                answer = Message({"error": refusal.fields})
            await send(stream, *answer)

    async def _answer(self, request: Message, stream: Stream) -> Message:
        method = request.fields["method"]
        if method not in self._handlers:
            raise RefusalError(
                "conflict",
                "guest_feature_unavailable",
                f"This workspace's agent is older than {method}.",
                "Upgrade the workspace.",
            )
        try:
            return await self._handlers[method](Request(*request), stream)
        except (RefusalError, LinkDownError, StreamClosedError):
            raise
        except OSError as error:
            raise refusal_for(error, request.fields.get("path")) from error
        except Exception as error:
            traceback.print_exc()
            message = f"The agent failed in {method}: {error!a}"
            raise RefusalError("internal_error", "agent_failed", message, "Please report this.") from error

    def _refresh_mounts(self) -> None:
        self._mounts.refresh()
        self._stand_ins.refresh()

    def _with_fresh_mounts(self, handler: Handler[F, Stream, Message]) -> Handler[F, Stream, Message]:
        def handle(request: Request[F], stream: Stream) -> Awaitable[Message]:
            self._refresh_mounts()
            return handler(request, stream)

        return handle

    def _prepared(self, handler: Handler[C, Stream, Message]) -> Handler[C, Stream, Message]:
        """Wrap a handler that starts a command, which must find its mounts fresh and its desktop ready."""

        async def handle(request: Request[C], stream: Stream) -> Message:
            self._refresh_mounts()
            command: methods.Command = request.fields
            if desktop.MARK in command.get("env", {}):
                with contextlib.suppress(RefusalError):
                    await self._helpers.start("desktop")
            # A server's port is looked for from its start on.
            self._activity.watch()
            return await handler(request, stream)

        return handle

    async def _follow(self, request: Request[methods.Follow], stream: Stream) -> Message:
        if methods.starts_command(fields := request.fields):
            return await self._prepared(self._commands.start_and_follow)(
                Request(fields, request.data), stream
            )
        return await self._commands.follow(request, stream)

    async def _ping(self, _: object, __: Stream) -> Message:
        return Message({})

    async def _end_crowds(self, request: Request[methods.CrowdSize], _: Stream) -> Message:
        groups = self._system.supervisor.groups
        crowds = [group for group in groups if len(group.pids()) >= request.fields["least"]]
        for group in crowds:
            group.kill_all()
        return Message({"ended": len(crowds)})

    async def _search(self, request: Request[methods.Search], _: Stream) -> Message:
        return Message(await search(self._processes, self._files.path_of(request), request.fields))

    @functools.cached_property
    def _kernels(self) -> "Kernels":
        from keyvm.guest.kernels.service import Kernels

        kernels = Kernels(self._commands)
        self._activity.has_cells = lambda: kernels.is_busy
        return kernels

    async def _picture(self, request: Request[methods.FileWithLimit], _: Stream) -> Message:
        return await read_picture(self._processes, self._files.path_of(request), request.fields["limit"])

    async def _start_watch(self, request: Request[methods.StartWatch], _: Stream) -> Message:
        fields = request.fields
        return await self._watches.start(
            fields["watch_id"], self._files.path_of(request), fields["recursive"]
        )

    async def _archive(self, request: Request[methods.File], stream: Stream) -> Message:
        from keyvm.guest.layers.archive import send_folder

        return await send_folder(self._files.path_of(request), stream)

    async def _matches(self, request: Request[methods.Patterns], stream: Stream) -> Message:
        from keyvm.guest.layers.archive import send_matches

        return await send_matches(request.fields["patterns"], stream)

    async def _unpack(self, request: Request[methods.File], stream: Stream) -> Message:
        from keyvm.guest.layers.unpacker import unpack_upload

        user = self._defaults.user
        return await unpack_upload(self._files.path_of(request), f"{user.uid}:{user.gid}", stream)

    async def _layers(self, request: Request[methods.LayerAction], stream: Stream) -> Message:
        # Few machines ever need tarfile.
        from keyvm.guest.layers import exporter, open_files, unpacker

        handlers = routes_by(
            "action",
            methods.LAYERS_FIND_OPEN_FILES.to(open_files.find),
            methods.LAYERS_MARK.to(exporter.mark),
            methods.LAYERS_EXPORT.to(exporter.export),
            methods.LAYERS_APPLY.to(unpacker.apply),
        )
        return await handlers[request.fields["action"]](request, stream)

    async def _resize(self, request: Request[methods.Resize], _: Stream) -> Message:
        self._memory.configure(request.fields["memory"])
        if "cpus" in request.fields:
            await asyncio.to_thread(self._system.use_hardware, request.fields["cpus"])
        return Message({})

    async def _pause(self, request: Request[methods.Pause], _: Stream) -> Message:
        """Freeze the user's processes and sync. The disk then holds every file, unchanged until a wake."""
        self._journal.on_pause()
        if request.fields.get("stops_timeouts"):
            timeouts.stop_all()
        async with self._host_changes.stopped():
            self._commands.may_start.clear()
        await self._system.supervisor.freeze()
        await self._files.wait_for_changes()
        await asyncio.to_thread(os.sync)
        # Each file that the kernel remembers would have to be saved and opened again.
        self._mounts.drop_unused()
        return Message({})

    async def _prepare_to_save(self, _: object, __: Stream) -> Message:
        held = await self._system.prepare_to_save()
        return Message({"held": held, "at_risk": [file["path"] for file in held]})

    async def _wake(self, request: Request[methods.Wake], _: Stream) -> Message:
        fields = request.fields
        self._system.wake(fields["time_ns"], request.data, self._network)
        self._identity.assume(fields["machine_id"], fields["hostname"])
        self._journal.on_wake(fields["machine_id"])
        network_env = await self._network.configure(fields["network"])
        self._defaults.configure(fields["user"], fields["cwd"], network_env | fields["env"])
        self._mounts.configure(
            fields.get("mounts", []), self._defaults.user, fields.get("host_open_files", 0)
        )
        self._stand_ins.configure(self._mounts.private_folders, self._mounts.protected_folders)
        self._defaults.search_first(self._stand_ins.folders)
        if "memory" in fields:
            self._memory.configure(fields["memory"])
        timeouts.start_all()
        self._system.supervisor.thaw()
        self._commands.may_start.set()
        return Message({})
