"""Faults that are planned ahead, and that strike at a counted step of the fake runtime or the store."""

import asyncio
from dataclasses import dataclass

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError

OF_THE_STORE = ("write fails", "store is down")
OF_THE_MACHINE = ("runtime fails", "machine dies", "machine hangs")
CRASH = "daemon crashes"


@dataclass(frozen=True)
class Fault:
    kind: str
    # The fault strikes once this many steps of its kind have passed.
    after: int


class Faults:
    def __init__(self):
        self.plan(None)
        self.revive()

    def plan(self, fault):
        self.fault = fault
        self.has_struck = False
        self._steps = 0

    def revive(self):
        self.crashed = asyncio.Event()

    def _strikes(self, *kinds):
        if not self.fault or self.fault.kind not in kinds:
            return None
        self._steps += 1
        is_lasting = self.has_struck and self.fault.kind == "store is down"
        if self._steps != self.fault.after + 1 and not is_lasting:
            return None
        self.has_struck = True
        return self.fault.kind

    def step(self):
        """Count a step. Nothing that a crashed daemon goes on to do may reach a machine or the store."""
        if self._strikes(CRASH):
            self.crashed.set()
        if self.crashed.is_set():
            raise asyncio.CancelledError

    def store_step(self):
        self.step()
        if self._strikes(*OF_THE_STORE):
            message = "The database failed."
            raise KeyvmError("dependency_unavailable", message, reason="store_unavailable", retryable=True)

    async def machine_step(self, process=None):
        await asyncio.sleep(0)
        self.step()
        match self._strikes(*(OF_THE_MACHINE if process else OF_THE_MACHINE[:1])):
            case "runtime fails":
                raise MachineError("The runtime failed.")
            case "machine dies":
                process.end()
            case "machine hangs":
                process.is_hung = True
