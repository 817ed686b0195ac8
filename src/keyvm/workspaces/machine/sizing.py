"""Bringing a machine to the size that its record asks for."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home
from keyvm.common.version import VERSION
from keyvm.models.workspaces import UpgradeTarget
from keyvm.protocol import methods
from keyvm.protocol.messages import send
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.images.sources import agent_digest
from keyvm.runtimes.images.store import edition_of
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.machine.state import Awake
from keyvm.workspaces.refusals import GUEST_FAULTS

if TYPE_CHECKING:
    from keyvm.workspaces.controller import Turn, WorkspaceController
    from keyvm.workspaces.machine.admission import Admission

_ANSWER_SECONDS = 120
# This pause keeps a guest from occupying the daemon with questions.
_BETWEEN_QUESTIONS_SECONDS = 0.05


class _Wanted(BaseModel):
    size: int


def todays_agent(home: Path) -> str:
    """Name the agent that a boot would get, together with the programs that would run its machine."""
    return f"{VERSION}+{agent_digest()[:8]}.{edition_of(Home(home).images)}".removesuffix(".")


def note_start_size(workspace: WorkspaceController) -> None:
    """Note that a machine which boots has the size in its blueprint."""
    blueprint = workspace.runtime.blueprint_of(workspace.folder)
    _note_applied(workspace, cpus=blueprint.cpus, memory_mib=blueprint.memory_mib)


def _note_applied(workspace: WorkspaceController, **sizes: int) -> None:
    workspace.observe(applied=workspace.record.applied | sizes)


def within_reach(workspace: WorkspaceController, size: Size) -> Size:
    """Return the nearest size that the machine can have without a boot."""
    booted = workspace.runtime.blueprint_of(workspace.folder)

    def memory(mib: int) -> int:
        if workspace.can("hotplug"):
            return min(max(mib, booted.memory_mib), booted.memory_mib + booted.growth_mib)
        return mib if workspace.can("live_memory") else booted.memory_mib

    cpus = min(size.cpus, booted.cpus) if workspace.can("hotplug") else booted.cpus
    held = memory(size.memory_mib_held) if size.memory_mib_held else None
    return Size(cpus, memory(size.memory_mib), size.disk_gib, held)


def guest_memory(workspace: WorkspaceController) -> methods.MemoryBounds:
    size = Size.of(workspace.record)
    has = workspace.record.applied["memory_mib"]
    if not size.memory_mib_held:
        return {"size": has, "least": has, "most": has}
    reach = within_reach(workspace, size)
    return {"size": has, "least": reach.least_mib, "most": reach.memory_mib}


def _steps(workspace: WorkspaceController) -> dict[str, int]:
    """Return the parts of the record's `applied` that have to change."""
    applied = workspace.record.applied
    size = Size.of(workspace.record)
    wanted = {"cpus": size.cpus, "memory_mib": size.memory_mib, "disk_gib": size.disk_gib}
    if any(applied[name] != value for name, value in wanted.items()):
        reach = within_reach(workspace, size)
        memory = min(max(applied["memory_mib"], reach.least_mib), reach.memory_mib)
        wanted |= {"cpus": reach.cpus, "memory_mib": memory}
    return {name: value for name, value in wanted.items() if applied[name] != value}


def needs_resizing(workspace: WorkspaceController) -> bool:
    state = workspace.machine_state
    if isinstance(state, Awake) and state.size != Size.of(workspace.record):
        return True
    return workspace.folder.exists() and bool(_steps(workspace))


def upgrade_target(workspace: WorkspaceController) -> UpgradeTarget | None:
    """Return what a boot with today's agent would change, if anything."""
    record = workspace.record
    size = Size.of(workspace.record)
    if not record.applied or record.deleted_at or not workspace.folder.exists():
        return None
    has_its_size = (record.applied["cpus"], record.applied["memory_mib"]) == (size.cpus, size.least_mib)
    is_current = record.applied.get("agent") == todays_agent(workspace.home) or not workspace.can("new_agent")
    if is_current and (has_its_size or within_reach(workspace, size) == size):
        return None
    return UpgradeTarget(agent=todays_agent(workspace.home), caps=size.caps)


def memory_to_start(workspace: WorkspaceController) -> int:
    has: int = workspace.record.applied["memory_mib"]
    return max(has, _steps(workspace).get("memory_mib", 0))


async def apply(workspace: WorkspaceController, awake: Awake, admission: Admission) -> None:
    """Resize an awake machine. The disk comes last, since its growth cannot be undone."""
    steps = _steps(workspace)
    with _as_failed_resize():
        async with asyncio.timeout(_ANSWER_SECONDS):
            if "memory_mib" in steps:
                await awake.agent.call(methods.RESIZE_CHECK({"size": steps["memory_mib"]}))
                await _set_memory(workspace, awake, admission, steps.pop("memory_mib"))
            if "disk_gib" in steps:
                await awake.machine.grow_disk(steps["disk_gib"])
            resize: methods.Resize = {"memory": guest_memory(workspace)}
            if steps:
                resize["cpus"] = steps.get("cpus", workspace.record.applied["cpus"])
            await awake.agent.call(methods.RESIZE(resize))
    _note_applied(workspace, **steps)


async def _set_memory(workspace: WorkspaceController, awake: Awake, admission: Admission, mib: int) -> None:
    had = workspace.record.applied["memory_mib"]
    await admission.admit_soon(workspace, most := max(mib, had))
    try:
        # Should the daemon die meanwhile, the next one must count the larger size.
        await workspace.update(lambda record: replace(record, applied=record.applied | {"memory_mib": most}))
    except KeyvmError:
        await admission.admit_soon(workspace, had)
        raise
    _note_applied(workspace, memory_mib=await awake.machine.set_memory(mib))
    faults.reach("memory.resized")
    await admission.admit_soon(workspace, workspace.record.applied["memory_mib"])
    await workspace.store_facts()


async def serve_elastic(workspace: WorkspaceController, agent: AgentConnection, admission: Admission) -> None:
    """Grow and shrink the machine as its agent asks, within its caps, for as long as this link lasts."""

    async def adjust(wanted: int, _: Turn) -> None:
        if isinstance(state := workspace.machine_state, Awake) and state.agent is agent:
            bounds = guest_memory(workspace)
            with contextlib.suppress(KeyvmError):
                await _set_memory(
                    workspace, state, admission, min(max(wanted, bounds["least"]), bounds["most"])
                )

    with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError):
        while True:
            async with agent.open_call(methods.MEMORY_WANTED({})) as line:
                wanted = _Wanted.model_validate((await receive_answer(line)).fields).size
                await workspace.run(partial(adjust, wanted))
                await send(line, methods.MemorySize(size=workspace.record.applied["memory_mib"]))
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
