"""The errors that several parts of the core give."""

import errno
from typing import Any

from pydantic import ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.link import LinkDownError, StreamClosedError
from keyvm.runtimes.contract import MachineError
from keyvm.store.records import WorkspaceRecord

GUEST_FAULTS = (LinkDownError, StreamClosedError, ProtocolError, ValidationError, TimeoutError)
RETRY_AFTER_SECONDS = 1


class CanceledError(KeyvmError):
    """The operation was called off before it had any effect."""


def deleted() -> KeyvmError:
    return KeyvmError(
        "conflict",
        "The workspace has been deleted.",
        reason="workspace_deleted",
        hint="Open its key for a new, empty one.",
    )


def require_suspendable(record: WorkspaceRecord) -> None:
    if record.lifetime == "session":
        hint = "Close it, or leave it: it parks by itself."
        raise KeyvmError("conflict", "A session cannot be suspended.", reason="session_lifetime", hint=hint)


def not_running(reason: str | None = None) -> KeyvmError:
    return KeyvmError(
        "workspace_not_running", "The workspace is not running.", reason=reason, hint="Resume it."
    )


def unresponsive(why: str = "does not answer") -> KeyvmError:
    return KeyvmError(
        "service_unavailable",
        f"The agent in the workspace {why}.",
        reason="guest_unresponsive",
        hint="Try again. If it lasts, suspend and resume the workspace, which boots it if need be.",
    )


def no_memory(queue_position: int = 1) -> KeyvmError:
    return KeyvmError(
        "service_unavailable",
        "The host's memory is taken by workspaces that are at work.",
        reason="host_capacity",
        hint="Send the same request again shortly, or suspend another workspace.",
        retryable=True,
        details={"queue_position": queue_position, "retry_after_seconds": RETRY_AFTER_SECONDS},
    )


def host_disk_full() -> KeyvmError:
    return KeyvmError(
        "service_unavailable",
        "The host's disk is full.",
        reason="host_disk_full",
        hint="Make room on the disk of KEYVM_HOME, for example by deleting workspaces, and try again.",
    )


def explain(error: Exception, *, is_start: bool = False) -> KeyvmError:
    if isinstance(error, KeyvmError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return host_disk_full()
    if isinstance(error, GUEST_FAULTS):
        return unresponsive()
    if isinstance(error, MachineError):
        hint = "Run `keyvm doctor`, then try again."
        if is_start:
            return KeyvmError("vm_start_failed", str(error), hint=hint, status=503)
        return KeyvmError("service_unavailable", str(error), reason="machine_failed", hint=hint)
    cause = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return KeyvmError(
        "internal_error", f"Unexpected {type(error).__name__}{cause}.", hint="See daemon.log in KEYVM_HOME."
    )


def failure_of(error: dict[str, Any]) -> KeyvmError:
    """Return the error that a failed operation has stored."""
    return KeyvmError(error["code"], error["message"], retryable=error["retryable"], details=error["details"])


def resume_required() -> KeyvmError:
    return KeyvmError(
        "resume_required",
        "The workspace's host failed, and it may have lost its newest changes.",
        reason="host_lost",
        hint="Resume it, check its state, and ask again.",
        status=409,
    )
