"""HTTP through an exposed port, and a keystroke in a terminal."""

import asyncio
import time
import uuid

from websockets.asyncio.client import connect

from bench.floor import BareMachine
from bench.rig import Samples, mcp_server, timing_table
from keyvm.protocol import methods
from keyvm.runtimes.connection import receive_answer
from tests.harness import Daemon

ROUNDS = 9
LARGE_MIB = 64
SERVER = f"""mkfifo ready; python3 -c "
import socket
server = socket.create_server(('', 8000))
print(flush=True)
while True:
    with server.accept()[0] as connection:
        size = {LARGE_MIB << 20} if b'/large' in connection.recv(9999) else 1
        connection.sendall(b'HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n' % size + bytes(size))
" >ready 2>/dev/null & read <ready"""


class Site:
    def __init__(self, workspace):
        workspace.sh(SERVER)
        self.host = workspace.json("PUT", "/ports/8000")["url"].removeprefix("http://")
        self.token = workspace.json("POST", "/ports/8000/tokens")["token"]

    async def get(self, path="/"):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.host.rpartition(":")[2], limit=1 << 20
        )
        head = f"GET {path} HTTP/1.1\r\nHost: {self.host}\r\nAuthorization: Bearer {self.token}\r\n"
        writer.write(f"{head}Connection: close\r\n\r\n".encode())
        assert (await reader.readline()).startswith(b"HTTP/1.1 200")
        while await reader.read(1 << 20):
            pass
        writer.close()


async def _over_the_raw_link(bare):
    async with bare.agent.open_call(methods.CONNECT({"port": 8000})) as stream:
        await receive_answer(stream)
        await stream.write(b"GET /large")
        received = 0
        while received < LARGE_MIB << 20:
            received += len(await stream.read())


async def _parked(daemon, bare, samples):
    workspace = daemon.open()
    site = Site(workspace)
    for _ in range(ROUNDS):
        await bare.freeze()
        await asyncio.to_thread(workspace.wait_for, residency="frozen")
        with samples.timing("frozen"):
            await site.get()
        started = time.perf_counter()
        await site.get()
        await bare.thaw()
        samples.add("awake and bare thaw", (time.perf_counter() - started) * 1000)
    samples.report("HTTP request to a frozen workspace", "frozen", "awake and bare thaw", plus=10)


async def _hibernated(scratch, samples):
    daemon = Daemon(scratch / "drowsy", KEYVM_FREEZE_AFTER_SECONDS=0.5, KEYVM_HIBERNATE_AFTER_SECONDS=1)
    try:
        workspace = daemon.start().open()
        site = Site(workspace)
        async with mcp_server(daemon, "mcp") as call:
            for _ in range(ROUNDS):
                await asyncio.to_thread(workspace.suspend, durable=True)
                with samples.timing("resume"):
                    await call("exec", workspace_key=workspace.key, command="true")
                await asyncio.to_thread(workspace.wait_for, residency="hibernated")
                with samples.timing("hibernated"):
                    await site.get()
    finally:
        daemon.tear_down()
    samples.report("HTTP request to a hibernated workspace", "hibernated", "resume", times=1.5)


async def _awake(daemon, bare, samples):
    workspace = daemon.open(idle_policy="never")
    site = Site(workspace)
    await bare.run(SERVER)
    for _ in range(3):
        with samples.timing("port"):
            await site.get("/large")
        with samples.timing("raw link"):
            await _over_the_raw_link(bare)
    samples.report(f"{LARGE_MIB} MiB out through a port", "port", "raw link")

    workspace.json("POST", "/pty", json={"session_id": (name := uuid.uuid4().hex), "argv": ["cat"]})
    url = f"ws{daemon.url[4:]}{workspace.path}/pty/{name}/attach?output_format=binary"
    async with (
        connect(url, additional_headers={"Authorization": f"Bearer {daemon.api_key}"}, proxy=None) as socket,
        mcp_server(daemon, "mcp") as call,
    ):
        for _ in range(50):
            with samples.timing("echo"):
                await socket.send(b"a")
                assert (await socket.recv())[8:] == b"a"
            with samples.timing("`true`"):
                await call("exec", workspace_key=workspace.key, command="true")
    samples.report("A keystroke's echo", "echo", "`true`", times=1)


async def run(daemon, scratch):
    bare = await BareMachine.create(scratch)
    try:
        timing_table()
        await _parked(daemon, bare, Samples())
        await _hibernated(scratch, Samples())
        await _awake(daemon, bare, Samples())
    finally:
        await bare.remove()
        await bare.runtime.close()
