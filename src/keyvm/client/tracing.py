"""Records what calls wait for: lifecycle operations, and the wakes that other calls cause."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from keyvm.models.workspaces import Operation


@dataclass
class Wait:
    """One open, suspend, resume, fork, delete, wake or wait, with its operation as last seen."""

    action: str
    operation: Operation | None = None
    outcome: str = "pending"
    phase: str = "request"
    phases: list[tuple[str, float]] = field(default_factory=list)
    """The finished phases in order, each with its seconds."""
    retries: int = 0
    _phase_start: float = field(default_factory=time.monotonic, repr=False)

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.phases)

    @property
    def cold_boot(self) -> bool:
        return bool(
            self.operation and self.operation.result and self.operation.result.memory_restored is False
        )

    @property
    def lost_state(self) -> bool:
        """Tell whether the workspace booted cold, or went back to a checkpoint because its host failed."""
        return self.cold_boot or bool(
            self.operation and self.operation.result and self.operation.result.host_lost
        )

    def observe(self, operation: Operation | None) -> None:
        self.operation = operation
        if operation and not operation.done:
            reason = operation.state_reason
            if operation.state == "capacity_pending" and operation.error:
                reason = f"position {operation.error.details.get('queue_position')}"
            self.enter(f"{operation.state}({reason})" if reason else operation.state)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._close_phase()
            self.phase = phase
            if current := _current.get():
                current.on_progress(self)

    def finish(self, outcome: str) -> None:
        self._close_phase()
        self.outcome = outcome

    def _close_phase(self) -> None:
        now = time.monotonic()
        # The reports of one step differ only after a comma or a colon, and count as one phase.
        name = re.sub(r"[,:].*\)$", ")", self.phase)
        earlier = self.phases.pop()[1] if self.phases and self.phases[-1][0] == name else 0
        self.phases.append((name, earlier + now - self._phase_start))
        self._phase_start = now


@dataclass
class Trace:
    on_progress: Callable[[Wait], object]
    patient_until: float = math.inf
    """After this monotonic time, a wait for work that reports its progress ends with that progress."""
    waits: list[Wait] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """The daemon's notices about starts that these calls did not wait for."""

    @property
    def cold_boot(self) -> Wait | None:
        """The wait in which a workspace lost its memory and booted from its disk, if there was one."""
        return next((wait for wait in self.waits if wait.cold_boot), None)

    @property
    def loss(self) -> Wait | None:
        """The wait with `lost_state`, if there was one."""
        return next((wait for wait in self.waits if wait.lost_state), None)

    @property
    def notice(self) -> str | None:
        """The text to show the user about any state that a workspace has lost."""
        results = (wait.operation.result for wait in self.waits if wait.operation)
        notices = [*self.notices, *(result.notice for result in results if result and result.notice)]
        return " ".join(dict.fromkeys(notices)) or None


_current: ContextVar[Trace | None] = ContextVar("keyvm_trace", default=None)


@contextmanager
def trace(
    on_progress: Callable[[Wait], object] = lambda _: None, patience: float = math.inf
) -> Iterator[Trace]:
    """Collect the waits of all calls in this block. `on_progress` is told of each new phase."""
    collected = Trace(on_progress, time.monotonic() + patience)
    token = _current.set(collected)
    try:
        yield collected
    finally:
        _current.reset(token)


def current_trace() -> Trace | None:
    return _current.get()


def is_out_of_patience() -> bool:
    return bool((current := _current.get()) and time.monotonic() > current.patient_until)


def begin_wait(action: str, phase: str) -> Wait:
    wait = Wait(action, phase=phase)
    if current := _current.get():
        current.waits.append(wait)
    return wait
