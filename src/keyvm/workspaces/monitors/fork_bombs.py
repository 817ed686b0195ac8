"""Rescuing an agent that a fork bomb starves, on a machine that cannot give it priority."""

import asyncio
import contextlib
import signal
import sys
from functools import partial

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.protocol import methods
from keyvm.runtimes.contract import Machine, MachineError, Unprioritized
from keyvm.runtimes.host import processes
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import MachineWoke
from keyvm.workspaces.machine.state import Awake
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Supervisor

# A machine with this many processes on the host is crowded. A command with half as many is the cause.
_CROWD = 200
_LOOK_SECONDS = 2
_PATIENCE_SECONDS = 3
_RESCUE_SECONDS = 60


class _Ended(BaseModel):
    ended: int


class ForkBombMonitor:
    def __init__(self, events: Events, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._watched: set[WorkspaceController] = set()
        events.subscribe(MachineWoke, self._on_wake)

    def _on_wake(self, event: MachineWoke) -> None:
        workspace = event.workspace
        if isinstance(workspace.machine, Unprioritized) and workspace not in self._watched:
            self._watched.add(workspace)
            self._supervisor.start("fork bomb", partial(self._watch, workspace))

    async def _watch(self, workspace: WorkspaceController) -> None:
        while workspace.residency == "resident":
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError):
                if (machine := workspace.machine) and await _is_starved(workspace, machine):
                    await workspace.run(partial(_rescue, machine))
        self._watched.remove(workspace)


async def _is_starved(workspace: WorkspaceController, machine: Machine) -> bool:
    if not (agent := workspace.ready_agent):
        return False
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await agent.call(methods.PING({}))
    except TimeoutError:
        return await asyncio.to_thread(processes.has_at_least, machine.pid or 0, _CROWD)
    return False


async def _rescue(machine: Machine, turn: Turn) -> None:
    """Stop all but the agent, which then has the time to find the command and kill it."""
    workspace = turn.workspace
    state = workspace.machine_state
    if sys.platform != "linux" or not isinstance(machine, Unprioritized):
        return
    if not isinstance(state, Awake) or workspace.machine is not machine:
        return
    try:
        await machine.signal_guest(signal.SIGSTOP)
        await machine.signal_guest(signal.SIGCONT, only_agent=True)
        async with asyncio.timeout(_RESCUE_SECONDS):
            answer = await state.agent.call(methods.PROCESSES_END_CROWDS({"least": _CROWD // 2}))
    finally:
        await machine.signal_guest(signal.SIGCONT)
    if _Ended.model_validate(answer.fields).ended:
        workspace.notices.add(
            "A command was killed, because its many processes kept the workspace from answering."
        )
