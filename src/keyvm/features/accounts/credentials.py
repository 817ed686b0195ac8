"""What all credentials share: how they are stored, refused and cut off."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

from keyvm.common.errors import KeyvmError


def digest(secret: str) -> str:
    """Hash a random secret. A password can be guessed, and needs a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def unauthenticated() -> KeyvmError:
    return KeyvmError(
        "unauthenticated",
        "The credential is missing, wrong or expired.",
        hint="Send `Authorization: Bearer KEY`; `keyvm env` prints the key.",
    )


def dead_link() -> KeyvmError:
    return KeyvmError(
        "not_found",
        "This link is wrong, has expired or was used already.",
        reason="invalid_link",
        hint="Ask for a new one.",
    )


def require_room(count: int, most: int, things: str) -> None:
    if count >= most:
        message = f"There may be {most:,} {things}."
        raise KeyvmError(
            "conflict", message, reason="limit_reached", hint="Use one that exists, or remove one."
        )


class Streams:
    """The open streaming responses, grouped by credential so that revoking one can cut them."""

    def __init__(self) -> None:
        self._open: dict[str, set[Callable[[], object]]] = {}

    @contextlib.contextmanager
    def holding(self, credential_id: str, cut: Callable[[], object]) -> Iterator[None]:
        self._open.setdefault(credential_id, set()).add(cut)
        try:
            yield
        finally:
            self._open[credential_id].remove(cut)
            if not self._open[credential_id]:
                del self._open[credential_id]

    def cut(self, credential_id: str) -> None:
        for cut in self._open.get(credential_id, ()):
            cut()
