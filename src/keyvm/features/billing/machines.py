"""Metering running machines, from the host's side: a guest's own figures could be anything."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace

from keyvm.common.events import Events
from keyvm.features.billing.ledger import GIB, HOUR, Ledger
from keyvm.models.usage import Meters
from keyvm.runtimes.contract import Machine
from keyvm.runtimes.host import processes
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import MachineGaugeRecord
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineEnding, MachineStarted, MemoryChanged
from keyvm.workspaces.machine.admission import Admission


@dataclass
class _Metered:
    machine: Machine
    gauge: MachineGaugeRecord
    held_mib: int
    resident_bytes: int = 0


class MachineMeter:
    def __init__(self, ledger: Ledger, admission: Admission, events: Events) -> None:
        self._ledger = ledger
        self._admission = admission
        self._metered: dict[WorkspaceController, _Metered] = {}
        self._left_running: dict[str, MachineGaugeRecord] = {}
        events.subscribe(MachineStarted, lambda event: self._begin(event.workspace, event.machine))
        for kind in (MachineEnding, MemoryChanged):
            events.subscribe(kind, lambda event: self.count(event.workspace))

    async def load(self, store: Store) -> None:
        self._left_running = {gauge.id: gauge for gauge in await store.find(MachineGaugeRecord)}

    def end_lost_gauges(self) -> None:
        """End the gauges of machines that are gone. Call this after the others have been adopted."""
        while self._left_running:
            self._ledger.note_gauge(self._left_running.popitem()[1], is_over=True)

    def _begin(self, workspace: WorkspaceController, machine: Machine) -> None:
        """Start metering. An adopted machine keeps its gauge, so time without a daemon counts too."""
        gauge = self._left_running.pop(workspace.id, None)
        if not gauge or gauge.pid != machine.pid:
            gauge = MachineGaugeRecord(
                id=workspace.id, pid=machine.pid or 0, cpu_seconds=0, counted_until=now()
            )
        self._metered[workspace] = _Metered(machine, gauge, self._admission.promised[workspace])

    def count(self, workspace: WorkspaceController, cpu_seconds: float | None = None) -> None:
        """Add the machine's usage up to now to the ledger, reading its CPU time unless that is given."""
        if not (metered := self._metered.get(workspace)):
            return
        gauge = metered.gauge
        until = now()
        if workspace.machine is metered.machine:
            reading = max(
                gauge.cpu_seconds, processes.cpu_seconds(gauge.pid) if cpu_seconds is None else cpu_seconds
            )
            hours = max(0, (until - gauge.counted_until).total_seconds()) / HOUR
            amounts = Meters(
                cpu_hours=(reading - gauge.cpu_seconds) / HOUR,
                memory_gib_hours=metered.held_mib / 1024 * hours,
                resident_gib_hours=metered.resident_bytes / GIB * hours,
                egress_gib=workspace.activity.take_sent_bytes() / GIB,
            )
            if not workspace.is_spare:
                self._ledger.add(self._ledger.subject_of(workspace), gauge.counted_until, until, amounts)
            metered.gauge = replace(gauge, cpu_seconds=reading, counted_until=until)
            metered.held_mib = self._admission.promised.get(workspace, 0)
        else:
            del self._metered[workspace]
        self._ledger.note_gauge(metered.gauge, is_over=workspace not in self._metered)

    async def count_all(self, project_ids: Collection[str] | None = None) -> None:
        for workspace, metered in list(self._metered.items()):
            if project_ids is None or workspace.record.project_id in project_ids:
                if workspace.machine is not metered.machine:
                    self.count(workspace)
                    continue
                resident_bytes, cpu_seconds = await asyncio.to_thread(_read, metered.gauge.pid)
                if self._metered.get(workspace) is metered:
                    metered.resident_bytes = resident_bytes
                    self.count(workspace, cpu_seconds)


def _read(pid: int) -> tuple[int, float]:
    return processes.resident_bytes(pid), processes.cpu_seconds(pid)
