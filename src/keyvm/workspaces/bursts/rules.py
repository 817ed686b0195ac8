"""Which bursts can run, how large, and what a failed one tells its caller."""

import os
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.models.base import ErrorDetail
from keyvm.models.commands import Burst, ExecRequest, Session
from keyvm.store.records import RunRecord
from keyvm.workspaces.calls.layers import Applied
from keyvm.workspaces.config.shapes import invalid
from keyvm.workspaces.controller import WorkspaceController

_USUAL_VCPUS = 8
_USUAL_MIB = 8192
_LEAST_MIB = 512
_NAMED_IN_A_NOTICE = 5


def unavailable(reason: str, message: str, hint: str = "Run it without burst.") -> KeyvmError:
    retryable = reason in ("host_capacity", "interrupted", "workspace_fenced")
    return KeyvmError("burst_unavailable", message, reason=reason, hint=hint, retryable=retryable)


def interrupted() -> KeyvmError:
    message = "The burst was interrupted. The workspace is unchanged."
    return unavailable("interrupted", message, "Run it again, with a new session_id.")


def agent_too_old() -> KeyvmError:
    message = (
        "The workspace's agent would replace files that were changed since. Run `keyvm ws upgrade` first."
    )
    return KeyvmError("conflict", message, reason="agent_outdated")


def describe_conflicts(applied: Applied, suffix: str) -> str:
    named = ", ".join(path[-200:] for path in applied.conflict_paths[:_NAMED_IN_A_NOTICE])
    more = f" and {applied.conflicts - _NAMED_IN_A_NOTICE} more" * (applied.conflicts > _NAMED_IN_A_NOTICE)
    return (
        f"These paths were touched after the burst ran, and keep their content: {named}{more}. "
        f"If the burst wrote one of them, its version is beside it, with {suffix} added to the name."
    )


def wants_burst(request: ExecRequest) -> bool:
    if request.burst == "auto":
        raise invalid("burst", "burst_mode_not_supported", "burst is always or never.", "Choose one.")
    if request.burst != "always" and (request.burst_vcpus or request.burst_memory_mib):
        raise invalid("burst", "burst_not_supported", "Only a burst takes a size.", "Set burst to always.")
    if request.burst == "always" and (request.stdin or request.stdin_open):
        raise invalid("stdin", "burst_not_supported", "A burst takes no input.", "Write it to a file first.")
    return request.burst == "always"


def size_of(workspace: WorkspaceController, request: ExecRequest, host_mib: int) -> Burst:
    """Return the size of the burst's copy, beside which the workspace keeps its own memory."""
    record = workspace.record
    most_vcpus = os.cpu_count() or 1
    most_mib = host_mib - record.applied["memory_mib"]
    for name, limit in (("burst_vcpus", most_vcpus), ("burst_memory_mib", most_mib)):
        if (getattr(request, name) or 0) > limit:
            error = invalid(
                name, "burst_size_exceeds_plan", f"On this host {name} can be {limit}.", "Ask for less."
            )
            error.details["limit"] = limit
            raise error
    if most_mib < _LEAST_MIB:
        raise unavailable("host_capacity", "The host has no memory for a copy beside the workspace.")
    return Burst(
        vcpus=request.burst_vcpus or min(max(_USUAL_VCPUS, record.cpus), most_vcpus),
        memory_mib=request.burst_memory_mib or min(max(_USUAL_MIB, record.memory_mib), most_mib),
    )


def note_failure(record: RunRecord, session: Session, cause: KeyvmError) -> RunRecord:
    """Put the failure into the session, and return the record with how far its changes were applied."""
    summary = session.burst
    assert summary
    is_ours = cause.code == "burst_unavailable"
    if "layer" in record.blobs:
        applied = cause.details.get("applied_entries")
        if isinstance(applied, int):
            record = replace(record, result=record.result | {"applied_entries": applied})
        applied = record.result.get("applied_entries", 0)
        total = summary.written_files + summary.written_dirs + summary.removed
        error = KeyvmError(
            "burst_apply_failed",
            f"The burst's changes are not all applied. {'It was interrupted.' if is_ours else cause.message}",
            reason="disk_full" if cause.code == "workspace_disk_full" else "apply_failed",
            hint=f"Remove the cause, then repeat the exec with the session_id {session.session_id}.",
            retryable=True,
            details={
                "applied_entries": applied,
                "pending_entries": total - applied,
                "session_id": session.session_id,
            },
        )
    else:
        error = cause
        if not is_ours:
            error = unavailable(
                "interrupted", f"{cause.message} The workspace is unchanged.", cause.hint or ""
            )
        session.state = "failed_to_start" if error.reason == "host_capacity" else "lost"
        session.exit_code = None
        session.error = error.message
    summary.error = ErrorDetail(
        code=error.code, message=error.message, retryable=error.retryable, details=error.details
    )
    return record
