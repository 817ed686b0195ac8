"""Tool results. Some clients show only the text and some only the structure, so each is complete."""

import base64
import json
import re

from mcp import types

from keyvm.client import KeyvmError, Trace, Wait
from keyvm.client.connection.wire import RefusedError
from keyvm.common.logs import redact
from keyvm.mcp.tool import Fields
from keyvm.models.workspaces import Operation

# A handler may return these special fields: pairs of image format and bytes, and whether the call failed.
IMAGES = "_images"
FAILED = "_failed"
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIFTED_DETAILS = (
    "reason",
    "hint",
    "last_state",
    "last_reason",
    "deadline_at",
    "queue_position",
    "retry_after_seconds",
    "rate_limit",
    "execution_id",
    "build_id",
    "current_tree_revision",
)


def present(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def tool_result(fields: Fields, *, is_error: bool = False) -> types.CallToolResult:
    is_error |= fields.pop(FAILED, False)
    images = [
        types.ImageContent(type="image", mime_type=f"image/{kind}", data=base64.b64encode(data).decode())
        for kind, data in fields.pop(IMAGES, ())
    ]
    # One lone surrogate would end the stdio server.
    text, scrubbed = _SURROGATE.subn("\ufffd", as_json(fields))
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=text), *images],
        # A client that shows only the structure would hide the images.
        structured_content=None if images else json.loads(text) if scrubbed else fields,
        is_error=is_error,
    )


def text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    """Return a result with no structured content, which some clients would show in place of the text."""
    content = types.TextContent(type="text", text=_SURROGATE.sub("\ufffd", text))
    return types.CallToolResult(content=[content], is_error=is_error)


def describe_error(error: KeyvmError) -> Fields:
    return present(
        code=error.code,
        message=redact(error.message),
        **{name: error.details.get(name) for name in _LIFTED_DETAILS},
        status=error.status,
        request_id=error.request_id,
        retryable=error.retryable,
        operation_id=error.operation_id,
        details={name: value for name, value in error.details.items() if name != "hint"},
        source=error.source if isinstance(error, RefusedError) else "client",
    )


def describe_waits(waited: Trace) -> Fields:
    """Return the timing of the call's wait, and a warning if a workspace lost its memory in it."""
    if not waited.waits:
        return present(notice=waited.notice)
    wait = waited.loss or waited.waits[-1]
    fields: Fields = {"timing": _timing(wait)}
    if wait.lost_state and wait.operation and (result := wait.operation.result):
        fields |= result.model_dump(include={"memory_restored", "cold_boot_reason"})
    return fields | present(notice=waited.notice)


def _timing(wait: Wait) -> Fields:
    total_ms = round(wait.seconds * 1000)
    server = _server_timing(wait.operation) if wait.operation else None
    return present(
        action=wait.action,
        outcome=wait.outcome,
        operation_id=wait.operation and wait.operation.id,
        total_ms=total_ms,
        phases=[f"{phase} {round(seconds * 1000)} ms" for phase, seconds in wait.phases],
        server=server,
        outside_server_ms=max(0, total_ms - server["total_ms"]) if server else None,
        retries=wait.retries,
    )


def _server_timing(operation: Operation) -> Fields | None:
    if not operation.completed_at:
        return None
    started_at = operation.started_at or operation.completed_at
    queued_ms = round((started_at - operation.created_at).total_seconds() * 1000)
    run_ms = round((operation.completed_at - started_at).total_seconds() * 1000)
    fields = {"queued_ms": queued_ms, "run_ms": run_ms, "total_ms": queued_ms + run_ms}
    if operation.result:
        paths = {"start_path", "resume_path", "memory_restored", "cold_boot_reason", "host_lost"}
        fields |= operation.result.model_dump(mode="json", include=paths, exclude_none=True)
    return fields
