"""What all operations have in common.

An operation is stored before it acts, and converges on its goal. After a crash it is simply run again.
"""

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from keyvm.models.workspaces import DesiredState, OperationKind, OperationResult, State
from keyvm.store.records import OperationRecord, new_id
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.host import Host
from keyvm.workspaces.machine.templates import TemplateMachines
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.registry import Registry

# These kinds put no workspace to work, and need none of its files on this host.
PASSIVE_KINDS = ("suspend", "delete")


@dataclass(frozen=True)
class Toolbox:
    """Operations work with these parts of the core."""

    host: Host
    registry: Registry
    index: OperationIndex
    templates: TemplateMachines
    checkpoints: Checkpoints


@dataclass(frozen=True)
class Operation(abc.ABC):
    """A subclass's fields are the operation's input, which is stored under their names."""

    kind: ClassVar[OperationKind]
    # Asking for the operation makes this the workspace's desired state.
    goal: ClassVar[DesiredState | None] = None
    # The operation is refused if its turn comes in another state.
    states: ClassVar[tuple[State, ...] | None] = None
    needs_disk: ClassVar[bool] = False
    id: str = field(default_factory=new_id, kw_only=True)

    @abc.abstractmethod
    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult: ...

    def can_join(self, last: OperationRecord) -> bool:
        """Tell whether the last operation in the queue does all that this one would."""
        return False

    def require_allowed(self, workspace: WorkspaceController) -> None:
        """This is the one place that refuses an operation for the workspace's state."""
        if workspace.state == "deleted" and self.goal != "deleted":
            raise refusals.deleted()
        if (self.states and workspace.state not in self.states) or (
            self.needs_disk and not workspace.has_disk
        ):
            raise refusals.not_running()

    def to_record(self, workspace_id: str) -> OperationRecord:
        return OperationRecord(id=self.id, workspace_id=workspace_id, kind=self.kind, input=self.input())

    def input(self) -> dict[str, Any]:
        given = (one for one in dataclasses.fields(self) if one.name != "id")
        return {one.name: value for one in given if (value := getattr(self, one.name)) != one.default}

    @classmethod
    def from_record(cls, record: OperationRecord) -> Self:
        names = {one.name for one in dataclasses.fields(cls)} & record.input.keys()
        return cls(id=record.id, **{name: record.input[name] for name in names})
