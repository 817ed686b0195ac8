"""A workspace and its checkpoints at one instant, as plain files in a folder of their own."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes import abilities
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.folder import Folder
from keyvm.runtimes.host import usage
from keyvm.runtimes.host.files import fsync, remove_tree, write_atomically
from keyvm.store.records import CheckpointRecord, WorkspaceRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import Turn, WorkspaceController

# In a stage, this file has the path of a draft outside the home.
_DRAFT_NOTE = "draft-path"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capture:
    record: WorkspaceRecord
    checkpoints: list[CheckpointRecord]
    # The keys are the paths, relative to a home, at which the folders belong.
    folders: dict[str, Path]


class Staging:
    """Temporary folders in the home, called stages. A starting daemon removes them all."""

    def __init__(self, folder: Path, runtimes: Runtimes, checkpoints: Checkpoints) -> None:
        self._folder = folder
        self._runtimes = runtimes
        self._checkpoints = checkpoints

    async def _remove(self, stage: Path) -> None:
        if (note := stage / _DRAFT_NOTE).exists():
            await _remove_draft(Path(json.loads(note.read_text())))
        for machine in stage.glob("*/"):
            if (machine / "disk").is_dir():
                await self._runtimes.able_to_remove(machine).remove(machine)
        await asyncio.to_thread(remove_tree, stage)

    async def clear(self) -> None:
        for stage in self._folder.glob("*"):
            await self._remove(stage)

    @contextlib.asynccontextmanager
    async def stage(self) -> AsyncIterator[Path]:
        (stage := self._folder / uuid.uuid4().hex).mkdir(parents=True)
        try:
            yield stage
        finally:
            await self._remove(stage)

    @contextlib.asynccontextmanager
    async def draft_beside(self, target: Path) -> AsyncIterator[Path]:
        """Yield a free path beside the target. Whatever is there at the end, or after a crash, goes."""
        async with self.stage() as stage:
            draft = target.with_name(f".keyvm-{stage.name}.draft")
            await asyncio.to_thread(write_atomically, stage / _DRAFT_NOTE, json.dumps(str(draft)))
            await asyncio.to_thread(fsync, self._folder, self._folder.parent)
            yield draft

    async def capture(self, workspace: WorkspaceController, stage: Path) -> Capture:
        """Copy the workspace into the stage, pausing it briefly. One with no disk gives no folders."""
        folders: dict[str, Path] = {}

        def place(kind: str, name: str) -> Path:
            (folder := folders.setdefault(f"{kind}/{name}", stage / name)).mkdir()
            return folder

        async def copy_all(turn: Turn) -> Capture:
            await turn.machine.download()
            kept = self._checkpoints.folder
            checkpoints = [one for one in await self._checkpoints.of(workspace) if (kept / one.id).exists()]
            if workspace.has_disk:
                abilities.require(workspace.record.runtime, "movable_home")
                await turn.machine.copy_to(place("machines", workspace.id), lasts=False)
                for one in checkpoints:
                    await workspace.runtime.clone(kept / one.id, place("checkpoints", one.id))
            return Capture(workspace.record, checkpoints, folders)

        with workspace.activity.copies.add(None):
            captured = await workspace.run(copy_all)
        for folder in folders.values():
            await workspace.runtime.make_portable(folder)
            await workspace.runtime.make_durable(folder)
        return captured


async def _remove_draft(draft: Path) -> None:
    """Remove the draft if possible. An unreachable disk must not keep the daemon from starting."""
    try:
        if await asyncio.to_thread(draft.is_dir):
            await usage.remove(draft)
        else:
            await asyncio.to_thread(draft.unlink, missing_ok=True)
    except (OSError, KeyvmError) as error:
        _log.warning("the unfinished %s could not be removed: %s", draft, error)


def images_needed(record: WorkspaceRecord, machines: Iterable[Path]) -> set[str]:
    """Return the names of the images that the workspace and the machines in these folders need to run."""
    names = attachments.images_of(record) | {record.base or ""}
    for folder in machines:
        blueprint, hardware = Folder(folder).read_description()
        names |= {blueprint.tools, blueprint.boot, blueprint.base, hardware.get("runsc", "").split("/")[0]}
    return names - {""}


def new_place(text: str, home: Path) -> Path:
    """Return the path, if it is absolute, unused and outside the home. This blocks."""
    path = Path(text)
    for is_wrong, problem, hint in (
        (not path.is_absolute(), "is not an absolute path", "Give the whole path."),
        (path.exists() or path.is_symlink(), "exists already", "Choose a new name."),
        (not path.parent.is_dir(), "is in a folder that does not exist", "Create that folder."),
        (path.resolve().is_relative_to(home.resolve()), "is inside KEYVM_HOME", "Choose a place outside it."),
    ):
        if is_wrong:
            raise KeyvmError("validation_failed", f"{path} {problem}.", reason="invalid_path", hint=hint)
    return path


@contextlib.contextmanager
def failures_explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{error.filename or path}: {error.strerror}."
        hint = "Check the path, and that its disk has room."
        raise KeyvmError("conflict", message, reason="file_error", hint=hint) from error
    except MachineError as error:
        raise refusals.explain(error) from error
