"""Idempotency keys of requests that make one record. The record bears the mark of its request."""

from typing import NamedTuple

from keyvm.common.errors import KeyvmError


class Mark(NamedTuple):
    # These are hashes of the Idempotency-Key and of the request.
    key: str
    request: str

    def __str__(self) -> str:
        return f"{self.key} {self.request}"


def stored(mark: Mark | None) -> str | None:
    return str(mark) if mark else None


def key_reused() -> KeyvmError:
    return KeyvmError(
        "conflict",
        "This Idempotency-Key was used for a different request.",
        reason="operation_id_reused",
        hint="Use a new key for each request.",
    )
