"""Booting each blueprint once, and keeping the saved machine in the cache."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from filelock import AsyncFileLock

from keyvm.models.recipes import Service
from keyvm.protocol import methods
from keyvm.protocol.link import LinkDownError
from keyvm.protocol.messages import AnyRequest, Message, Request
from keyvm.resources.templates import services
from keyvm.resources.templates.builtin import SOFTWARE
from keyvm.runtimes.connection import BOOT_SECONDS, AgentConnection
from keyvm.runtimes.contract import Blueprint, Machine, MachineError, Runtime
from keyvm.runtimes.host.files import use
from keyvm.runtimes.images.bases import Base
from keyvm.runtimes.images.store import Report


@dataclass(frozen=True)
class WarmUp:
    """This says what is brought up before a snapshot is taken."""

    defaults: dict[str, Any] = field(default_factory=lambda: {"user": "0", "cwd": "/", "env": {}})
    services: dict[str, Service] = field(default_factory=dict)
    # The snapshot's name begins with this.
    prefix: str = ""


_COLD = WarmUp()


class Templates:
    def __init__(self, runtime: Runtime, cache: Path) -> None:
        self._runtime = runtime
        self._snapshots = cache / "snapshots" / "v1"

    async def base(self, slug: str, image: str | None, report: Report) -> Base:
        images = self._runtime.images
        return await (images.image(image, report) if image else images.template(SOFTWARE[slug], report))

    async def snapshot(self, blueprint: Blueprint, report: Report, warm_up: WarmUp = _COLD) -> Path:
        """Return a saved machine to clone. A clone does not refer to it afterwards."""
        folder = self._snapshots / (warm_up.prefix + await self._runtime.fingerprint(blueprint))
        if use(folder) and self._runtime.is_saved(folder):
            return folder
        report("Booting the template, once for this machine size")
        self._snapshots.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(folder.with_suffix(".lock")):
            if not self._runtime.is_saved(folder):
                draft = folder.with_suffix(".draft")
                try:
                    await self._build(draft, blueprint, warm_up)
                except BaseException:
                    await self._runtime.remove(draft)
                    raise
                await self._runtime.remove(folder)
                draft.rename(folder)
        return folder

    async def _build(self, draft: Path, blueprint: Blueprint, warm_up: WarmUp) -> None:
        if interrupted := await self._runtime.adopt(draft):
            await interrupted.kill()
        await self._runtime.remove(draft)
        draft.mkdir()
        await self._runtime.create(draft, blueprint)
        machine = await self._runtime.boot(draft)
        try:
            await _warm_up(machine, warm_up)
            await machine.save()
        except (LinkDownError, TimeoutError, MachineError) as error:
            why = f"no answer in {BOOT_SECONDS} s." if isinstance(error, TimeoutError) else error
            raise MachineError(f"The template did not boot: {why} {await machine.diagnose()}") from error
        finally:
            await machine.kill()
        await self._runtime.keep_as_template(draft)


def warm_up_command(session_id: str) -> Request[methods.Run]:
    fields: methods.Run = {
        "session_id": session_id,
        "argv": ["bash", "-lc", "true"],
        "wait_ms": 60_000,
        "max_output_bytes": 2,
    }
    return methods.EXEC_RUN(fields)


async def _warm_up(machine: Machine, warm_up: WarmUp) -> None:
    """Run one command, so that every workspace starts with bash in its page cache. There is no network."""
    async with asyncio.timeout(BOOT_SECONDS):
        agent = await AgentConnection.establish(machine, lambda stream: stream.close())

    async def call(request: AnyRequest) -> Message:
        async with asyncio.timeout(BOOT_SECONDS):
            return await agent.call(request)

    with contextlib.closing(agent):
        async with asyncio.timeout(BOOT_SECONDS):
            await agent.wake("0" * 32, "template", cast(methods.Settings, warm_up.defaults | {"network": {}}))
        await call(warm_up_command("-warm-up"))
        for name, service in warm_up.services.items():
            await services.start(call, name, service, {})
        for name, service in warm_up.services.items():
            await services.wait_until_ready(call, name, service, {})
        await call(methods.PAUSE({}))
