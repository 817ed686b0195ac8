"""A runtime whose machines are objects in memory. Their folders and seals are the real ones."""

import collections
import json
import shutil
from dataclasses import replace

from fakes.faults import Faults
from fakes.guest import DISK, Process

from keyvm.runtimes.base import BaseRuntime
from keyvm.runtimes.contract import NO_SHARES, Accelerator, CannotRestoreError, MachineError, plan
from keyvm.runtimes.folder import Folder
from keyvm.runtimes.images.bases import TEMPLATE_DEFAULTS, Base

IMAGE = "memory.json"


class Host:
    """A host outlives a daemon. It has the machines' processes, and the count of each command's runs."""

    def __init__(self):
        self.faults = Faults()
        self.runs = collections.Counter()
        self._processes = {}

    def process_in(self, folder):
        process = self._processes.get(folder)
        return process if process and not process.ended.is_set() else None

    def running(self):
        return [process for process in map(self.process_in, self._processes) if process]

    def start(self, folder, memory):
        assert not self.process_in(folder), "two processes in one folder"
        self._processes[folder] = Process(folder, memory, lambda session_id: self.runs.update([session_id]))
        return self._processes[folder]


class _Limit:
    def __init__(self, process, mib, listener):
        self._process = process
        self.mib = mib
        self.listener = listener
        self.stop_at = None

    def _let_run(self, stop_at):
        self.stop_at = stop_at
        self._process.is_at_limit = False
        self._process.note_change()

    def enforce(self, margin_mib):
        self._let_run(self.mib - margin_mib)

    def allow(self, mib):
        self._let_run(max(self.mib, self._process.mib + mib))

    def relax(self):
        self._let_run(None)

    def close(self):
        self._process.limit = None
        self.relax()


class FakeMachine:
    pid = None

    def __init__(self, process, faults):
        self._process = process
        self._faults = faults

    async def _step(self):
        await self._faults.machine_step(self._process)
        if self._process.ended.is_set():
            raise MachineError("The machine has ended.")

    async def connect(self, protocol):
        await self._step()
        self._process.connect(protocol)

    def serves(self, shares):
        return True

    async def freeze(self):
        await self._process.until_out_of_call()
        await self._step()
        self._process.is_frozen = True

    async def thaw(self):
        await self._step()
        self._process.is_frozen = False
        self._process.note_change()

    def _write_image(self, folder):
        (folder / IMAGE).write_text(json.dumps(self._process.memory))
        Folder(folder).seal([folder / IMAGE])

    async def save(self, *, or_disk_alone=False):
        self._process.is_frozen = True
        await self._step()
        self._write_image(self._process.folder)
        self._process.end()

    async def copy_to(self, folder):
        self._process.is_frozen = True
        await self._step()
        for name in (DISK, "machine.json"):
            shutil.copy(self._process.folder / name, folder)
        self._write_image(folder)

    async def is_quicker_saved(self):
        """Answer by the guest's own history, so that both ways of forking are taken."""
        return len(self._process.memory["sessions"]) % 2 == 1

    def held_mib(self):
        return self._process.mib

    def limit_growth(self, mib, listener):
        self._process.limit = _Limit(self._process, self._process.mib + mib, listener)
        return self._process.limit

    async def set_memory(self, mib):
        await self._step()
        return mib

    async def grow_disk(self, gib):
        await self._step()

    async def kill(self):
        self._faults.step()
        self._process.end()

    async def wait_for_exit(self):
        await self._process.ended.wait()

    async def detach(self):
        self._process.hang_up()

    async def diagnose(self):
        return ""


class _Images:
    def __init__(self, folder):
        self._folder = folder

    def built_template(self, software):
        return self._folder / software.name

    async def template(self, software, report):
        return Base(self._folder / software.name, TEMPLATE_DEFAULTS)


class FakeRuntime(BaseRuntime):
    name = "fake"

    def __init__(self, host, images):
        super().__init__()
        self.images = _Images(images)
        self._host = host
        self._faults = host.faults

    async def probe(self, report):
        return Accelerator("none", "It is a fake.")

    async def blueprint(self, base, shape, report):
        return plan(base, shape, "tools", "boot", base.folder.name)

    async def _renewed(self, blueprint, report):
        return replace(blueprint, boot="newer")

    async def fingerprint(self, blueprint):
        return f"fake-{blueprint.cpus}-{blueprint.memory_mib}"

    async def create(self, folder, blueprint):
        await self._faults.machine_step()
        Folder(folder).describe(blueprint, {}, durable=False)
        (folder / DISK).write_text("{}")

    async def clone(self, source, folder):
        await self._faults.machine_step()
        assert not self._host.process_in(source), "a clone of a running machine"
        for name in (DISK, "machine.json"):
            shutil.copy(source / name, folder)
        if seal := await self._intact_seal(source):
            image = [shutil.copy(path, folder / path.name) for path in Folder(source).image_of(seal)]
            Folder(folder).seal(image, seal.loss)

    async def boot(self, folder, shares=NO_SHARES):
        await self._faults.machine_step()
        await self._consume(folder)
        return FakeMachine(self._host.start(folder, None), self._faults)

    def mib_to_start(self, folder):
        image = folder / IMAGE
        return (
            json.loads(image.read_text()).get("mib", 100) if self.is_saved(folder) and image.exists() else 100
        )

    async def _memory_in(self, folder):
        await self._faults.machine_step()
        await self._expanded(Folder(folder))
        return json.loads((folder / IMAGE).read_text())

    async def restore(self, folder, shares=NO_SHARES):
        async with self._exclusive(folder):
            machine = FakeMachine(self._host.start(folder, await self._memory_in(folder)), self._faults)
            Folder(folder).consume()
        return machine

    async def start_reader(self, folder):
        if self.blueprint_of(folder).shares_folders:
            raise CannotRestoreError("shares_folders")
        async with self._exclusive(folder):
            return FakeMachine(self._host.start(folder, await self._memory_in(folder)), self._faults)

    async def adopt(self, folder):
        if process := self._host.process_in(folder):
            if not self.is_saved(folder):
                return FakeMachine(process, self._faults)
            process.end()
        return None

    async def sync_disk(self, folder):
        await self._faults.machine_step()

    async def _delete(self, folder):
        self._faults.step()
        assert not self._host.process_in(folder), "a running machine's folder was deleted"
        shutil.rmtree(folder, ignore_errors=True)
