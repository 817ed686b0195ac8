"""Rescuing an agent that a fork bomb starves, on a machine that cannot give it priority."""

import asyncio
import contextlib
import signal
import sys
from functools import partial

from keyvm.errors import KeyvmError
from keyvm.host import processes
from keyvm.runtimes.contract import Machine, MachineError, Unprioritized
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Tasks

# On the host. Half as many in one command mark it as the cause.
_CROWD = 200
_LOOK_SECONDS = 2
_PATIENCE_SECONDS = 3
_RESCUE_SECONDS = 60


class Crowding:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._watched: set[Workspace] = set()

    def watch(self, workspace: Workspace) -> None:
        if isinstance(workspace.machine, Unprioritized) and workspace not in self._watched:
            self._watched.add(workspace)
            self._tasks.supervise("fork bomb", partial(self._watch, workspace))

    async def _watch(self, workspace: Workspace) -> None:
        while workspace.residency == "resident":
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError):
                if (machine := workspace.machine) and await _is_starved(workspace, machine):
                    await _rescue(workspace, machine)
        self._watched.remove(workspace)


async def _is_starved(workspace: Workspace, machine: Machine) -> bool:
    if not (agent := workspace.ready_agent):
        return False
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await agent.call("ping", {})
    except TimeoutError:
        return await asyncio.to_thread(processes.has_at_least, machine.pid or 0, _CROWD)
    return False


async def _rescue(workspace: Workspace, machine: Machine) -> None:
    """With all else stopped, the agent has the time to find the command and kill it."""
    if sys.platform != "linux" or not isinstance(machine, Unprioritized):
        return
    async with workspace.lock:
        if (
            workspace.machine is not machine
            or workspace.residency != "resident"
            or not (agent := workspace.agent)
        ):
            return
        try:
            await machine.signal_guest(signal.SIGSTOP)
            await machine.signal_guest(signal.SIGCONT, only_agent=True)
            async with asyncio.timeout(_RESCUE_SECONDS):
                answer = await agent.call("processes.end_crowds", {"least": _CROWD // 2})
        finally:
            await machine.signal_guest(signal.SIGCONT)
    if answer.fields.get("ended"):
        workspace.notify(
            "A command was killed, because its many processes kept the workspace from answering."
        )
