"""Routes each stream that the host opens to the call that it names."""

import asyncio
import contextlib
import os
import traceback
from collections.abc import Awaitable, Callable

from keyvm.guest import identity, pipes, process_table, volumes, walking
from keyvm.guest.activity import Activity
from keyvm.guest.commands import Commands
from keyvm.guest.defaults import Defaults
from keyvm.guest.files import Files
from keyvm.guest.helping import Helpers
from keyvm.guest.memory import Memory
from keyvm.guest.network import inbound
from keyvm.guest.network.service import Network
from keyvm.guest.search import search
from keyvm.guest.services import Services
from keyvm.guest.stand_ins.scripts import StandIns
from keyvm.guest.system import System, own_program
from keyvm.guest.terminals import Terminals
from keyvm.protocol import desktop
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError
from keyvm.protocol.messages import Message, RefusalError, receive, send
from keyvm.protocol.paths import refusal_for

Handler = Callable[[Message, Stream], Awaitable[Message]]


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
        self._memory = Memory(system.supervisor)
        self._commands = commands = Commands(system, self._defaults, self._memory)
        self._activity = Activity(system.supervisor, commands, self._network, self._memory)
        commands.on_end = self._activity.watch
        terminals, services = Terminals(commands), Services(commands, system.supervisor)
        self._helpers = Helpers(commands, self._defaults)
        self._handlers: dict[str, Handler] = {
            "ping": self._ping,
            "pause": self._pause,
            "prepare_to_save": self._prepare_to_save,
            "wake": self._wake,
            "activity": self._activity.report,
            "memory.wanted": self._memory.take_line,
            "resize.check": self._memory.make_room,
            "resize": self._resize,
            "connect": inbound.connect,
            "processes.list": process_table.list_processes,
            "processes.signal": process_table.signal_process,
            "processes.end_crowds": self._end_crowds,
            "terminal.type": terminals.type,
            "terminal.resize": terminals.resize,
            "terminal.read": terminals.read,
            "exec.ids": commands.list_ids,
            "exec.start": commands.start,
            "exec.run": commands.run,
            "exec.get": commands.get,
            "exec.read": commands.read,
            "exec.output": commands.stream_output,
            "exec.stdin": commands.write_stdin,
            "exec.cancel": commands.cancel,
            "exec.signal": commands.send_signal,
            "files.read": self._files.read,
            "files.read_whole": self._files.read_whole,
            "files.walk": walking.walk,
            "files.write": self._files.write,
            "files.patch": self._files.patch,
            "files.remove": self._files.remove,
            "files.stat": self._files.stat,
            "files.list": self._files.list,
            "files.search": self._search,
            "services.start": services.start,
            "services.look": services.look,
            "services.others": services.end_others,
            "volumes.in_use": volumes.in_use,
            "volumes.stop_writers": volumes.stop_writers,
            "layers": self._layers,
            "pipes.find": pipes.find,
            "pipes.make": pipes.make,
            "helpers.call": self._helpers.call,
            "helpers.stop": self._helpers.stop,
        }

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
            if method.startswith("files.") or "argv" in request.fields:
                self._mounts.refresh()
                self._stand_ins.refresh()
            if "argv" in request.fields and desktop.MARK in request.fields.get("env", ()):
                with contextlib.suppress(RefusalError):
                    await self._helpers.start("desktop")
            return await self._handlers[method](request, stream)
        except (RefusalError, LinkDownError, StreamClosedError):
            raise
        except OSError as error:
            raise refusal_for(error, request.fields.get("path")) from error
        except Exception as error:
            traceback.print_exc()
            message = f"The agent failed in {method}: {error!a}"
            raise RefusalError("internal_error", "agent_failed", message, "Please report this.") from error

    async def _ping(self, _: Message, __: Stream) -> Message:
        return Message({})

    async def _end_crowds(self, request: Message, _: Stream) -> Message:
        groups = self._system.supervisor.groups
        crowds = [group for group in groups if len(group.pids()) >= request.fields["least"]]
        for group in crowds:
            group.kill_all()
        return Message({"ended": len(crowds)})

    async def _search(self, request: Message, _: Stream) -> Message:
        return Message(await search(self._processes, self._files.path_of(request), request.fields))

    async def _layers(self, request: Message, stream: Stream) -> Message:
        # Few machines ever need tarfile.
        from keyvm.guest.layers import applying, exporting, open_files

        handlers = {"mark": exporting.mark, "export": exporting.export, "apply": applying.apply}
        handlers["find_open_files"] = open_files.find
        return await handlers[request.fields["action"]](request, stream)

    async def _resize(self, request: Message, _: Stream) -> Message:
        self._memory.configure(request.fields["memory"])
        if "cpus" in request.fields:
            await asyncio.to_thread(self._system.use_hardware, request.fields["cpus"])
        return Message({})

    async def _pause(self, _: Message, __: Stream) -> Message:
        """Afterwards the disk alone holds every file, and nothing changes it until `wake`."""
        self._commands.may_start.clear()
        await self._system.supervisor.freeze()
        await self._files.wait_for_changes()
        await asyncio.to_thread(os.sync)
        # Each file that the kernel remembers would have to be saved and opened again.
        self._mounts.drop_unused()
        return Message({})

    async def _prepare_to_save(self, _: Message, __: Stream) -> Message:
        held = await self._system.prepare_to_save()
        return Message({"held": held, "at_risk": [file["path"] for file in held]})

    async def _wake(self, request: Message, _: Stream) -> Message:
        fields = request.fields
        self._system.wake(fields["time_ns"], request.data, self._network)
        self._identity.assume(fields["machine_id"], fields["hostname"])
        network_env = await self._network.configure(fields["network"])
        self._defaults.configure(fields["user"], fields["cwd"], network_env | fields["env"])
        self._mounts.configure(
            fields.get("mounts", []), self._defaults.user, fields.get("host_open_files", 0)
        )
        self._stand_ins.configure(self._mounts.private_folders, self._mounts.protected_folders)
        self._defaults.search_first(self._stand_ins.folders)
        if "memory" in fields:
            self._memory.configure(fields["memory"])
        self._system.supervisor.thaw()
        self._commands.may_start.set()
        return Message({})
