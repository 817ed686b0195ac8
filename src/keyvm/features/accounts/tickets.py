"""Short-lived secrets that each stand for a value. A restart of the daemon ends them."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from cachetools import TLRUCache

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.credentials import dead_link, digest
from keyvm.store.records import now

T = TypeVar("T")
_MOST = 10_000


class Tickets(Generic[T]):
    def __init__(self, minutes: int) -> None:
        self._lifetime = timedelta(minutes=minutes)
        # Each value is kept with its expiry, so that a ticket which is put back gains no time.
        self._values = TLRUCache[str, tuple[float, T]](_MOST, lambda _, ticket, __: ticket[0], time.time)

    @property
    def expiry(self) -> datetime:
        """Return the time at which a ticket that is issued now expires."""
        return now() + self._lifetime

    def issue(self, value: T) -> str:
        self.put(token := f"kvo_{secrets.token_urlsafe(32)}", value)
        return token

    def put(self, token: str, value: T) -> None:
        self._values[digest(token)] = self.expiry.timestamp(), value

    def find(self, token: str) -> T | None:
        found = self._values.get(digest(token))
        return found[1] if found else None

    def peek(self, token: str) -> T:
        if (value := self.find(token)) is None:
            raise dead_link()
        return value

    def redeem(self, token: str) -> T:
        with self.redeeming(token) as value:
            return value

    @contextlib.contextmanager
    def redeeming(self, token: str) -> Iterator[T]:
        """Use the ticket up, unless the block fails in a way that is worth another try."""
        if not (taken := self._values.pop(digest(token), None)):
            raise dead_link()
        try:
            yield taken[1]
        except KeyvmError as error:
            if error.retryable:
                self._values[digest(token)] = taken
            raise
