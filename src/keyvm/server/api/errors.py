"""Turning every failure into the one error body of /v1."""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from starlette.exceptions import HTTPException
from starlette.websockets import WebSocket

from keyvm.common.errors import KeyvmError
from keyvm.models.base import ErrorBody, ErrorDetail
from keyvm.models.commands import ErrorEvent
from keyvm.protocol.link import LinkDownError
from keyvm.workspaces.calls.access import cut_off

_MAX_ISSUES = 20
# These tags say which model a body was checked against, and are no part of a field's path.
UNION_TAGS = ("<session>", "<execution>")
_HTTP_PROBLEMS = {
    404: ("not_found", "See /v1/openapi.json for the routes."),
    405: ("bad_request", "See /v1/openapi.json for the routes."),
}


def error_body(error: KeyvmError, request_id: str) -> ErrorBody:
    detail = ErrorDetail(
        code=error.code,
        message=error.message,
        retryable=error.retryable,
        request_id=request_id,
        operation_id=error.operation_id,
        details=error.details,
    )
    return ErrorBody(error=detail)


def error_response(error: KeyvmError, request_id: str) -> Response:
    headers = {}
    if isinstance(seconds := error.details.get("retry_after_seconds"), int):
        headers["Retry-After"] = str(seconds)
    # A message may quote a lone surrogate from the request, which UTF-8 cannot carry.
    body = json.dumps(error_body(error, request_id).model_dump(), ensure_ascii=False).encode(errors="replace")
    return Response(body, error.status or 500, headers, "application/json")


def _translate(error: Exception) -> KeyvmError:
    if isinstance(error, KeyvmError):
        return error
    if isinstance(error, HTTPException):
        code, hint = _HTTP_PROBLEMS.get(error.status_code, ("bad_request", "Send a JSON object in UTF-8."))
        return KeyvmError(code, error.detail, hint=hint, status=error.status_code)
    if isinstance(error, RequestValidationError | WebSocketRequestValidationError):
        issues = [
            {
                "path": "/" + "/".join(str(part)[:100] for part in issue["loc"] if part not in UNION_TAGS),
                "message": issue["msg"],
            }
            for issue in error.errors()[:_MAX_ISSUES]
        ]
        message = "; ".join(f"{issue['path']}: {issue['message']}" for issue in issues) + "."
        return KeyvmError(
            "validation_failed", message, hint="Correct it and try again.", details={"issues": issues}
        )
    return cut_off()


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        refusal = _translate(error)
        if refusal.reason == "template_not_found" and (
            organization_id := request.state.trail.organization_id
        ):
            # Templates are the core's, which knows nothing of builds.
            await request.app.state.services.builds.explain_missing(
                organization_id, refusal.details.get("template"), refusal
            )
        return error_response(refusal, request.state.request_id)

    for kind in (
        KeyvmError,
        HTTPException,
        RequestValidationError,
        WebSocketRequestValidationError,
        LinkDownError,
    ):
        app.add_exception_handler(kind, handler)


async def close_with(socket: WebSocket, error: KeyvmError) -> None:
    await socket.send_text(ErrorEvent(error=error_body(error, socket.state.request_id)).model_dump_json())
    await socket.close(4410 if error.code == "not_found" else 4000 + (error.status or 500))
