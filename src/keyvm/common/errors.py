"""The one error type, shared by the daemon, the client and the edges."""

from typing import Any

STATUS_OF_CODE = {
    "bad_request": 400,
    "unauthenticated": 401,
    "allowance_exhausted": 402,
    "card_required": 402,
    "entitlement_required": 402,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "burst_apply_failed": 409,
    "burst_unavailable": 409,
    "stale_epoch": 409,
    "workspace_busy": 409,
    "workspace_not_running": 409,
    "payload_too_large": 413,
    "range_not_satisfiable": 416,
    "validation_failed": 422,
    "quota_exceeded": 429,
    "rate_limited": 429,
    "internal_error": 500,
    "dependency_unavailable": 503,
    "service_unavailable": 503,
    "timeout": 504,
    "workspace_disk_full": 507,
}


class KeyvmError(Exception):
    """A refusal or failure: `code` and `reason` are for programs, `message` and `hint` for people."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        reason: str | None = None,
        hint: str | None = None,
        retryable: bool = False,
        details: dict[str, Any] | None = None,
        operation_id: str | None = None,
        request_id: str | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retryable = retryable
        self.details = dict(details or {})
        if reason is not None:
            self.details["reason"] = reason
        if hint is not None:
            self.details["hint"] = hint
        self.operation_id = operation_id
        self.request_id = request_id
        self.status = status or STATUS_OF_CODE.get(code)

    @property
    def reason(self) -> str | None:
        return self.details.get("reason")

    @property
    def hint(self) -> str | None:
        """Return the next step that the user can take."""
        return self.details.get("hint")

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


def not_for_mode(mode: str, operation: str, code: str = "conflict") -> KeyvmError:
    hint = "Open a new key with the mode file_first."
    if mode == "file_first":
        hint = "It has no machine between calls: use exec and the file tools, or open a processful workspace."
    return KeyvmError(
        code,
        f"A {mode} workspace does not support {operation}.",
        reason="not_supported_for_mode",
        hint=hint,
        details={"mode": mode, "operation": operation},
    )


def no_such(thing: str) -> KeyvmError:
    """Return the error for a thing that does not exist, or that belongs to someone else."""
    return KeyvmError("not_found", f"There is no such {thing}.", hint=f"List your {thing}s.")


def invalid_setting(message: str, hint: str = "Correct or unset it.") -> KeyvmError:
    return KeyvmError("validation_failed", message, reason="invalid_setting", hint=hint)


def newer_format(
    message: str = "A newer keyvm has used this home.", hint: str = "Upgrade keyvm."
) -> KeyvmError:
    return KeyvmError("conflict", message, reason="newer_home", hint=hint)
