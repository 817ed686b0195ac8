"""What every runtime promises the core. The fake, on which the core is tested, is held to the same."""

import asyncio
import contextlib
import hashlib
import itertools
import uuid

import pytest
from fakes.runtime import FakeRuntime, Host

from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home, cache_folder
from keyvm.common.settings import load_daemon_settings
from keyvm.protocol import methods
from keyvm.protocol.messages import send
from keyvm.resources.templates.snapshots import Templates
from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.contract import CannotRestoreError, Shape

pytestmark = pytest.mark.contract
NOTE = "/home/user/note"


class Guest:
    """A started machine. The ids of its commands stand for its memory."""

    def __init__(self, machine, agent):
        self.machine = machine
        self.agent = agent

    @classmethod
    async def of(cls, machine, wakes=True):
        await machine.thaw()
        guest = cls(machine, await AgentConnection.establish(machine, lambda stream: stream.close()))
        if wakes:
            settings = {"user": "user", "cwd": "/home/user", "env": {}, "network": {}}
            await guest.agent.wake("1" * 32, "contract", settings)
        return guest

    async def remember(self):
        fields = {"session_id": uuid.uuid4().hex, "argv": ["true"], "wait_ms": 60_000, "max_output_bytes": 2}
        await self.agent.call(methods.EXEC_RUN(fields))
        return fields["session_id"]

    async def remembers(self, session_id):
        return session_id in (await self.agent.call(methods.EXEC_IDS({}))).fields["ids"]

    async def write(self, content):
        fields = {"path": NOTE, "mode": None, "create_parents": False, "append": False}
        fields |= {"idempotency_key": uuid.uuid4().hex, "fingerprint": ""}
        async with self.agent.open_call(methods.FILES_WRITE(fields)) as stream:
            await send(stream, {}, content)
            await send(stream, {"sha256": hashlib.sha256(content).hexdigest()})
            await receive_answer(stream)

    async def read(self):
        with contextlib.suppress(KeyvmError):
            return (await self.agent.call(methods.FILES_READ_WHOLE({"path": NOTE, "limit": 100}))).data
        return None

    async def pause(self):
        await self.agent.call(methods.PAUSE({}))
        await self.machine.freeze()
        self.agent.close()


class Bench:
    def __init__(self, runtime, machines, cache):
        self.runtime = runtime
        self.folders = []
        self._names = (machines / str(uuid.uuid4()) for _ in itertools.count())
        self._templates = Templates(runtime, cache)

    def empty_folder(self):
        self.folders.append(next(self._names))
        self.folders[-1].mkdir(parents=True)
        return self.folders[-1]

    async def new_machine(self):
        base = await self._templates.base("minimal", None, print)
        blueprint = await self.runtime.blueprint(base, Shape(), print)
        folder = self.empty_folder()
        await self.runtime.instantiate(await self._templates.snapshot(blueprint, print), folder)
        assert self.runtime.blueprint_of(folder).memory_mib == blueprint.memory_mib
        return folder

    async def restore(self, folder):
        return await Guest.of(await self.runtime.restore(folder))


@pytest.fixture(params=["fake", "real"])
def check(request, tmp_path):
    async def run(story):
        home = Home(tmp_path)
        if request.param == "fake":
            bench = Bench(FakeRuntime(Host(), home.images), home.machines, tmp_path)
        else:
            choice = await Runtimes(load_daemon_settings(), home).choose(print)
            bench = Bench(choice.runtime, home.machines, cache_folder())
        try:
            await story(bench)
        finally:
            for folder in bench.folders:
                if left := await bench.runtime.adopt(folder):
                    await left.kill()
                await bench.runtime.remove(folder)
            await bench.runtime.close()
        assert list(home.machines.iterdir()) == []

    return lambda story: asyncio.run(run(story))


def test_memory_and_files_come_through_a_save_a_copy_and_a_new_daemon(check):
    async def story(bench):
        runtime = bench.runtime
        guest = await bench.restore(folder := await bench.new_machine())
        assert not runtime.is_saved(folder)
        mark = await guest.remember()
        await guest.write(b"one")

        await guest.pause()
        await guest.machine.freeze()
        await guest.machine.copy_to(copied := bench.empty_folder())
        await guest.machine.detach()
        guest = await Guest.of(await runtime.adopt(folder))
        await guest.write(b"two")

        await guest.pause()
        await guest.machine.save()
        assert (runtime.is_saved(folder), runtime.is_durable(folder)) == (True, False)
        assert (await runtime.make_durable(folder), runtime.is_durable(folder)) == (True, True)
        assert await runtime.adopt(folder) is None
        await runtime.clone(folder, cloned := bench.empty_folder())
        await runtime.compress(folder)

        if runtime.name not in PROFILES or "offline_reads" in PROFILES[runtime.name].abilities:
            reader = await Guest.of(await runtime.start_reader(cloned), wakes=False)
            assert await reader.read() == b"two"
            reader.agent.close()
            await reader.machine.kill()

        for one, content in ((folder, b"two"), (copied, b"one"), (cloned, b"two")):
            guest = await bench.restore(one)
            assert (await guest.remembers(mark), await guest.read()) == (True, content)
            await guest.write(b"its own")
            guest.agent.close()
            await guest.machine.kill()

    check(story)


@pytest.mark.slow_when_emulated
def test_a_killed_machine_cannot_be_restored_and_boots_with_its_files(check):
    async def story(bench):
        runtime = bench.runtime
        guest = await bench.restore(folder := await bench.new_machine())
        mark = await guest.remember()
        await guest.write(b"kept")
        for _ in range(2):
            await guest.machine.kill()
        await guest.machine.wait_for_exit()
        guest.agent.close()

        with pytest.raises(CannotRestoreError, match="host_lost"):
            await runtime.restore(folder)
        assert not await runtime.make_durable(folder)
        runtime.drop_memory(folder, "upgraded")
        with pytest.raises(CannotRestoreError, match="upgraded"):
            await runtime.restore(folder)

        guest = await Guest.of(await runtime.boot(folder))
        assert (await guest.remembers(mark), await guest.read()) == (False, b"kept")
        guest.agent.close()
        await guest.machine.kill()

    check(story)
