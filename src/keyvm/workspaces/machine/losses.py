"""What callers are told when a workspace's processes are lost, or would be."""

import json
from collections.abc import Sequence

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import HeldFile, MemoryLoss

_CAUSES = {
    "host_lost": "its machine stopped without being saved",
    "runtime_changed": "the host's processor or its runtime has changed",
    "memory_image_damaged": "its saved memory is damaged",
    "guest_unresponsive": "it did not answer after its memory was restored",
    "deleted_files_open": "a process held a deleted file that could not be saved with it",
    "upgraded": "it was upgraded",
    "volume_attached": "it got its first volume, which needs another device",
    "mounts_changed": "its mounts have changed",
    "copied": "it is a copy of another's disk",
    "open_files_gone": "a file that a process held open was deleted on the host",
}


class NotSavableError(KeyvmError):
    """The machine was not saved, because that would have cost its processes."""

    def __init__(self, held: Sequence[HeldFile]) -> None:
        super().__init__(
            "conflict",
            f"The workspace was not saved, because {_cause(MemoryLoss('deleted_files_open', tuple(held)))}. "
            "Its processes are kept.",
            reason="processes_not_savable",
            hint="End that process and try again, or suspend with force, which gives up every process.",
            details={"held": list(map(vars, held))},
        )


def _cause(loss: MemoryLoss) -> str:
    # The names come from the guest, so they are quoted.
    held = "; ".join(
        f"{json.dumps(one.command)} with pid {one.pid} held {json.dumps(one.path)}" for one in loss.held
    )
    return _CAUSES[loss.reason] + (f" ({held})" if held else "")


def cold_boot_notice(loss: MemoryLoss) -> str:
    files = "Its files are kept"
    if loss.reason == "host_lost":
        files += ", apart from what commands wrote in the last seconds without syncing"
    return (
        f"The workspace was booted from its disk, because {_cause(loss)}. {files}. "
        "No process survived: start servers and background commands again."
    )


def suspend_notice(loss: MemoryLoss) -> str:
    return f"Every file is saved, but no process, because {_cause(loss)}. The next call boots the workspace."


def checkpoint_notice(name: str, loss: MemoryLoss) -> str:
    return (
        f"The checkpoint {name} has every file, but no process, because {_cause(loss)}. "
        "A rollback to it boots the workspace."
    )
