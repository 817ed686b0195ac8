"""The metrics that say how many workspaces there are, and what the host has left."""

import collections
import shutil
from dataclasses import dataclass

from keyvm.common import metrics
from keyvm.store.database import Store
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.registry import Registry


@dataclass
class Gauges:
    store: Store
    registry: Registry
    admission: Admission

    async def update(self) -> None:
        counts = collections.Counter(
            await self.store.values(WorkspaceRecord, "observed_state", deleted_at=None)
        )
        counts["hibernated"] = counts.pop("running", 0)
        for workspace in self.registry.loaded():
            if workspace.record.observed_state == "running" and workspace.machine:
                counts["hibernated"] -= 1
                counts[workspace.residency] += 1
        for state in ("creating", "resident", "frozen", "hibernated", "suspended", "failed"):
            metrics.WORKSPACES.labels(state).set(counts[state])
        metrics.MEMORY.labels("budget").set(self.admission.budget_mib << 20)
        metrics.MEMORY.labels("promised").set(self.admission.counted_mib << 20)
        metrics.DISK.set(shutil.disk_usage(self.registry.machines).free)
