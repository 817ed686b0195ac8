"""keyvm's errors with the statuses and codes from which E2B's SDKs choose their exceptions."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from starlette.responses import Response

from keyvm.common.errors import KeyvmError
from keyvm.features.sandboxes.service import no_sandbox

GONE = ("sandbox_not_found", "workspace_not_found", "workspace_deleted")
_MAX_ISSUES = 10
_WRONG_KIND = (
    "not_a_directory",
    "is_a_directory",
    "not_a_regular_file",
    "directory_not_empty",
    "mount_point",
)
_CODES = {
    400: Code.INVALID_ARGUMENT,
    401: Code.UNAUTHENTICATED,
    402: Code.PERMISSION_DENIED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    409: Code.FAILED_PRECONDITION,
    413: Code.INVALID_ARGUMENT,
    429: Code.RESOURCE_EXHAUSTED,
    501: Code.UNIMPLEMENTED,
    502: Code.UNAVAILABLE,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
    507: Code.RESOURCE_EXHAUSTED,
}


def unsupported(what: str, hint: str = "See docs/e2b.md for what differs.") -> KeyvmError:
    return KeyvmError("bad_request", f"{what} is not supported by keyvm.", reason="not_supported", hint=hint)


def invalid(issues: Iterable[Mapping[str, Any]]) -> KeyvmError:
    """Word pydantic's issues, without the values, which may be secret."""
    said = []
    for issue in list(issues)[:_MAX_ISSUES]:
        field = ".".join(str(part)[:100] for part in issue["loc"] if part not in ("body", "query"))
        if issue["type"] == "extra_forbidden":
            return unsupported(field)
        said.append(f"{field}: {issue['msg']}")
    return KeyvmError("bad_request", "; ".join(said) + ".", hint="Correct it and try again.")


def _explain(error: KeyvmError, in_a_sandbox: bool) -> tuple[int, str]:
    if error.reason in GONE:
        return 502 if in_a_sandbox else 404, str(no_sandbox())
    if error.reason == "user_not_found":
        return 401, str(error)
    if error.code == "validation_failed" or error.reason in _WRONG_KIND:
        return 400, str(error)
    return error.status or (504 if error.code == "timeout" else 500), str(error)


def response_to(error: KeyvmError, in_a_sandbox: bool) -> Response:
    status, message = _explain(error, in_a_sandbox)
    seconds = error.details.get("retry_after_seconds")
    body = json.dumps({"code": status, "message": message})
    return Response(body, status, {"Retry-After": str(seconds)} if seconds else {}, "application/json")


def for_connect(error: KeyvmError) -> ConnectError:
    status, message = _explain(error, in_a_sandbox=True)
    code = Code.ALREADY_EXISTS if error.reason == "already_exists" else _CODES.get(status, Code.INTERNAL)
    return ConnectError(code, message)
