"""A guest in a few dictionaries, with an agent that speaks the real link protocol.

Its one command, `append PATH TEXT`, writes to the page cache, which reaches the disk only at a sync.
"""

import asyncio
import contextlib
import hashlib
import json

from keyvm.protocol import AGENT_VERSION
from keyvm.protocol.frames import Decoder, Kind, encode
from keyvm.protocol.link import Link, LinkDownError, StreamClosedError
from keyvm.protocol.messages import RefusalError, receive, send

DISK = "disk.json"


def _describe(path, content):
    fields = {"path": path, "name": path, "type": "file", "size": len(content), "mode": "644"}
    return fields | {"uid": 0, "gid": 0, "modified_at": "2000-01-01T00:00:00Z"}


class Process:
    """This stands for a machine's process, and so outlives a daemon."""

    def __init__(self, folder, memory, on_command):
        self.folder = folder
        self.memory = memory or {"cache": {}, "sessions": [], "is_paused": True}
        self.is_frozen = False
        self.is_hung = False
        self.limit = None
        self.is_at_limit = False
        self.is_in_call = False
        self.ended = asyncio.Event()
        self._on_command = on_command
        self._growing = None
        self._wire = None
        self._calls = set()
        self._changed = asyncio.Event()

    @property
    def mib(self):
        return self.memory.get("mib", 100)

    def use(self, mib, *, in_one_call=False):
        """Have the user's processes take this much memory, as soon as they run and as far as they may.

        Neither the agent nor the runtime can pause a process in the midst of one system call.
        """
        self.is_in_call = in_one_call
        self.memory["wanted_mib"] = mib
        self.note_change()

    def _grow(self):
        is_paused = self.memory["is_paused"] and not self.is_in_call
        if self.is_frozen or self.is_at_limit or is_paused or self.ended.is_set():
            return
        self.memory["mib"] = self.memory.get("wanted_mib", self.mib)
        if self.limit and self.limit.stop_at and self.mib > self.limit.stop_at:
            self.memory["mib"] = self.limit.stop_at
            self.is_at_limit = True
            self.limit.listener.on_stopped()
        elif self.is_in_call:
            self.is_in_call = False
            self.note_change()

    async def until_out_of_call(self):
        while self.is_in_call and not self.ended.is_set():
            await self._changed.wait()

    def files(self):
        return json.loads((self.folder / DISK).read_text()) | self.memory["cache"]

    def _sync(self, written=None):
        files = self.files() | (written or {})
        (self.folder / DISK).write_text(json.dumps(files))
        self.memory["cache"] = {}

    def note_change(self):
        # The host enforces a limit when it hears that the guest has woken, and a guest needs time to grow.
        if self._growing:
            self._growing.cancel()
        self._growing = asyncio.get_running_loop().call_later(0.1, self._grow)
        self._changed.set()
        self._changed = asyncio.Event()

    def end(self):
        self.ended.set()
        self._changed.set()
        self.hang_up()

    def hang_up(self):
        if self._wire:
            self._wire.abort()

    def connect(self, protocol):
        self.hang_up()
        self._wire = _Wire(self, protocol)
        protocol.connection_made(self._wire)

    def accept(self, stream):
        call = asyncio.create_task(self._serve(stream))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        stream.on_end = call.cancel

    async def until_running(self, or_paused=True):
        while (
            self.is_frozen or self.is_hung or self.is_at_limit or (self.memory["is_paused"] and not or_paused)
        ):
            await self._changed.wait()

    async def _serve(self, stream):
        with contextlib.closing(stream), contextlib.suppress(LinkDownError, StreamClosedError):
            request = await receive(stream)
            await self.until_running()
            try:
                answer = await self._answer(request.fields, stream)
            except RefusalError as refusal:
                answer = {"error": refusal.fields}, b""
            await send(stream, *answer)

    async def _answer(self, fields, stream):
        match fields["method"]:
            case "wake":
                self.memory["is_paused"] = False
                self.note_change()
            case "pause":
                self.memory["is_paused"] = True
                self._sync()
            case "activity":
                return {"since_command": 1e6, "since_work": 1e6}, b""
            case "prepare_to_save":
                return {"at_risk": []}, b""
            case "exec.ids":
                return {"ids": self.memory["sessions"]}, b""
            case "exec.run":
                await self.until_running(or_paused=False)
                return self._run(fields), b""
            case "files.write":
                return await self._write(fields, stream), b""
            case "files.read_whole":
                if (content := self.files().get(fields["path"])) is None:
                    raise RefusalError("not_found", "file_not_found", "There is no such file.", "Write it.")
                return _describe(fields["path"], content), content.encode()
            case "ping" | "resize" | "resize.check":
                pass
            case method:
                raise AssertionError(f"the fake agent lacks {method}")
        return {}, b""

    def _run(self, fields):
        session_id = fields["session_id"]
        if session_id not in self.memory["sessions"]:
            self.memory["sessions"].append(session_id)
            if words := fields["argv"][-1].partition("append ")[2].split():
                self.memory["cache"][words[0]] = self.files().get(words[0], "") + f"{words[1]}\n"
                self._on_command(session_id)
        return {"session": {"session_id": session_id, "state": "exited", "exit_code": 0}, "sizes": [0] * 4}

    async def _write(self, fields, stream):
        content = b""
        while "sha256" not in (part := await receive(stream)).fields:
            content += part.data
        await self.until_running()
        self._sync({fields["path"]: content.decode()})
        digest = hashlib.sha256(content).hexdigest()
        written = {
            "path": fields["path"],
            "bytes_written": len(content),
            "sha256": digest,
            "revision": digest,
        }
        return written | {"durable": True, "file": _describe(fields["path"], content)}


class _Wire(asyncio.Transport):
    """The host's end of a byte stream to the agent."""

    def __init__(self, process, protocol):
        super().__init__()
        self._process = process
        self._protocol = protocol
        self._decoder = Decoder()
        self._link = None
        self._is_open = True
        self._received = asyncio.Queue()
        self._reading = asyncio.create_task(self._read())

    def write(self, data):
        # Bytes that reach gVisor while it saves can leave the restored guest deaf.
        assert not self._process.is_frozen, "the host wrote to a frozen machine"
        self._received.put_nowait(bytes(data))

    async def _read(self):
        while True:
            data = await self._received.get()
            await self._process.until_running()
            for frame in self._decoder.feed(data):
                if frame.kind == Kind.HELLO:
                    self._link = Link(self._send, is_host=False, on_stream=self._process.accept)
                    self._send(encode(Kind.HELLO, AGENT_VERSION, frame.payload))
                else:
                    self._link.receive(frame)

    def _send(self, data):
        asyncio.get_running_loop().call_soon(self._deliver, bytes(data))

    def _deliver(self, data):
        if self._is_open:
            self._protocol.get_buffer(len(data))[: len(data)] = data
            self._protocol.buffer_updated(len(data))

    def pause_reading(self):
        """The fake guest never floods its link."""

    def resume_reading(self):
        pass

    def abort(self):
        if self._is_open:
            self._is_open = False
            self._reading.cancel()
            if self._link:
                self._link.drop()
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)
