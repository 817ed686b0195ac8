"""The floor: the runtime and the agent driven directly, with no daemon, HTTP, database or MCP."""

import contextlib
import uuid

from keyvm.common.home import Home, cache_folder
from keyvm.common.settings import load_daemon_settings
from keyvm.protocol import methods
from keyvm.protocol.messages import send
from keyvm.resources.templates.snapshots import Templates
from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.contract import Shape
from keyvm.runtimes.images.bases import TEMPLATE_DEFAULTS


class BareMachine:
    def __init__(self, runtime, folder):
        self.runtime, self.folder = runtime, folder
        self.identity = uuid.uuid4().hex
        folder.mkdir()

    @classmethod
    async def create(cls, scratch):
        runtimes = Runtimes(load_daemon_settings(), Home(scratch / "bare"))
        runtime = (await runtimes.choose(print)).runtime
        templates = Templates(runtime, cache_folder())
        blueprint = await runtime.blueprint(await templates.base("minimal", None, print), Shape(), print)
        bare = cls(runtime, scratch / "floor")
        await runtime.instantiate(await templates.snapshot(blueprint, print), bare.folder)
        await bare.resume()
        return bare

    async def true(self):
        await self.run("true")

    async def run(self, script):
        fields = {"session_id": uuid.uuid4().hex, "argv": ["bash", "-lc", script]}
        answer = await self.agent.call(
            methods.EXEC_RUN(fields | {"wait_ms": 60_000, "max_output_bytes": 1000})
        )
        assert answer.fields["session"]["exit_code"] == 0
        return answer.data

    async def write(self, path, chunks):
        fields = {"path": path, "mode": None, "create_parents": False, "append": False}
        fields |= {"idempotency_key": uuid.uuid4().hex, "fingerprint": ""}
        async with self.agent.open_call(methods.FILES_WRITE(fields)) as stream:
            for chunk in chunks:
                await send(stream, {}, chunk)
            await send(stream, {"sha256": "0" * 64})
            await receive_answer(stream)

    async def read(self, path):
        async with self.agent.open_call(
            methods.FILES_READ({"path": path, "offset": 0, "length": None})
        ) as stream:
            left = (await receive_answer(stream)).fields["length"]
            while left:
                left -= len((await receive_answer(stream)).data)

    async def _wake(self):
        await self.agent.wake(self.identity, "floor", TEMPLATE_DEFAULTS | {"network": {}})

    async def freeze(self):
        await self.agent.call(methods.PAUSE({}))
        await self.machine.freeze()

    async def thaw(self):
        await self.machine.thaw()
        await self._wake()

    async def _prepare_to_save(self):
        await self.agent.call(methods.PAUSE({}))
        if "saving_open_files" not in PROFILES[self.runtime.name].abilities:
            await self.agent.call(methods.PREPARE_TO_SAVE({}))

    async def suspend(self):
        await self._prepare_to_save()
        await self.machine.save()
        self.agent.close()

    async def resume(self):
        self.machine = await self.runtime.restore(self.folder)
        self.agent = await AgentConnection.establish(self.machine)
        await self._wake()

    async def remove(self):
        self.agent.close()
        await self.machine.kill()
        await self.runtime.remove(self.folder)


@contextlib.asynccontextmanager
async def bare_machine(scratch):
    bare = await BareMachine.create(scratch)
    try:
        yield bare
    finally:
        await bare.remove()
        await bare.runtime.close()
