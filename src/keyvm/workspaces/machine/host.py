"""The parts that all workspaces on this host share."""

from dataclasses import dataclass
from pathlib import Path

from keyvm.common.events import Events
from keyvm.runtimes.choice import Runtimes
from keyvm.store.database import Store
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.tasks import Tasks


@dataclass(frozen=True)
class Host:
    store: Store
    runtimes: Runtimes
    backend: Backend
    admission: Admission
    egress: Egress
    events: Events
    tasks: Tasks
    # This folder has a folder for each machine.
    machines: Path
    # No mount may show these folders to a guest.
    private_folders: list[Path]
