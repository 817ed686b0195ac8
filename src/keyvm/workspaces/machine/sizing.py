"""Bringing a machine to the size that its record asks for. Callers hold the workspace's lock."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace

from pydantic import BaseModel

from keyvm import faults
from keyvm.errors import KeyvmError
from keyvm.images.sources import agent_digest
from keyvm.protocol.messages import Fields, send
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.contract import MachineError
from keyvm.version import VERSION
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.refusals import GUEST_FAULTS

_ANSWER_SECONDS = 120
# So that a guest cannot keep the daemon busy with questions.
_BETWEEN_QUESTIONS_SECONDS = 0.05


class _Wanted(BaseModel):
    size: int


def todays_agent() -> str:
    return f"{VERSION}+{agent_digest()[:8]}"


def note_start_size(workspace: Workspace) -> None:
    """The machine is as its blueprint says."""
    blueprint = workspace.runtime.blueprint_of(workspace.folder)
    _note_applied(workspace, cpus=blueprint.cpus, memory_mib=blueprint.memory_mib)


def _note_applied(workspace: Workspace, **sizes: int) -> None:
    workspace.observe(applied=workspace.record.applied | sizes)


def within_reach(workspace: Workspace, size: Size) -> Size:
    """As near to the size as the machine can come without a boot."""
    booted = workspace.runtime.blueprint_of(workspace.folder)

    def memory(mib: int) -> int:
        if workspace.can("hotplug"):
            return min(max(mib, booted.memory_mib), booted.memory_mib + booted.growth_mib)
        return mib if workspace.can("live_memory") else booted.memory_mib

    cpus = min(size.cpus, booted.cpus) if workspace.can("hotplug") else booted.cpus
    held = memory(size.memory_mib_held) if size.memory_mib_held else None
    return Size(cpus, memory(size.memory_mib), size.disk_gib, held)


def guest_memory(workspace: Workspace) -> Fields:
    size, has = Size.of(workspace.record), workspace.record.applied["memory_mib"]
    if not size.memory_mib_held:
        return {"size": has, "least": has, "most": has}
    reach = within_reach(workspace, size)
    return {"size": has, "least": reach.least_mib, "most": reach.memory_mib}


def _steps(workspace: Workspace) -> dict[str, int]:
    """The parts of `applied` that have to change."""
    applied, size = workspace.record.applied, Size.of(workspace.record)
    wanted = {"cpus": size.cpus, "memory_mib": size.memory_mib, "disk_gib": size.disk_gib}
    if any(applied[name] != value for name, value in wanted.items()):
        reach = within_reach(workspace, size)
        memory = min(max(applied["memory_mib"], reach.least_mib), reach.memory_mib)
        wanted |= {"cpus": reach.cpus, "memory_mib": memory}
    return {name: value for name, value in wanted.items() if applied[name] != value}


def needs_resizing(workspace: Workspace) -> bool:
    return workspace.folder.exists() and (workspace.has_untold_size or bool(_steps(workspace)))


def memory_to_start(workspace: Workspace) -> int:
    has: int = workspace.record.applied["memory_mib"]
    return max(has, _steps(workspace).get("memory_mib", 0))


class Sizing:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def apply(self, workspace: Workspace) -> None:
        """It must be resident. The disk comes last, since that cannot be undone."""
        steps, agent = _steps(workspace), workspace.agent
        assert workspace.machine
        assert agent
        workspace.has_untold_size = False
        with _as_failed_resize():
            async with asyncio.timeout(_ANSWER_SECONDS):
                if "memory_mib" in steps:
                    await agent.call("resize.check", {"size": steps["memory_mib"]})
                    await self._set_memory(workspace, steps.pop("memory_mib"))
                if "disk_gib" in steps:
                    await workspace.machine.grow_disk(steps["disk_gib"])
                hardware = {"cpus": steps.get("cpus", workspace.record.applied["cpus"])} if steps else {}
                await agent.call("resize", {"memory": guest_memory(workspace), **hardware})
        _note_applied(workspace, **steps)

    async def _set_memory(self, workspace: Workspace, mib: int) -> None:
        assert workspace.machine
        had = workspace.record.applied["memory_mib"]
        await self._admission.admit_soon(workspace, most := max(mib, had))
        try:
            # Should the daemon die meanwhile, the next one must count the larger size.
            await workspace.update(
                lambda record: replace(record, applied=record.applied | {"memory_mib": most})
            )
        except KeyvmError:
            await self._admission.admit_soon(workspace, had)
            raise
        _note_applied(workspace, memory_mib=await workspace.machine.set_memory(mib))
        faults.reach("memory.resized")
        await self._admission.admit_soon(workspace, workspace.record.applied["memory_mib"])
        await workspace.store_facts()

    async def serve_elastic(self, workspace: Workspace, agent: AgentConnection) -> None:
        """Grow and shrink it as its agent asks, within its caps, for as long as this link lasts."""
        with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError):
            while True:
                async with agent.open_call("memory.wanted", {}) as line:
                    wanted = _Wanted.model_validate((await receive_answer(line)).fields).size
                    async with workspace.lock:
                        if workspace.agent is agent and workspace.residency == "resident":
                            bounds = guest_memory(workspace)
                            with contextlib.suppress(KeyvmError):
                                await self._set_memory(
                                    workspace, min(max(wanted, bounds["least"]), bounds["most"])
                                )
                    await send(line, {"size": workspace.record.applied["memory_mib"]})
                await asyncio.sleep(_BETWEEN_QUESTIONS_SECONDS)


@contextlib.contextmanager
def _as_failed_resize() -> Iterator[None]:
    try:
        yield
    except (*GUEST_FAULTS, MachineError) as error:
        hint = "Try again. If it lasts, upgrade the workspace, which boots it."
        raise KeyvmError(
            "conflict", f"The resize failed: {error!r}.", reason="resize_failed", hint=hint
        ) from error
