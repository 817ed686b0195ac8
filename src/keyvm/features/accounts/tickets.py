"""Short-lived secrets that each stand for a value. A restart of the daemon ends them."""

import contextlib
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.credentials import dead_link, digest
from keyvm.store.records import now

T = TypeVar("T")
_MOST = 10_000


class Tickets(Generic[T]):
    def __init__(self, minutes: int) -> None:
        self._lifetime = timedelta(minutes=minutes)
        self._values: OrderedDict[str, tuple[datetime, T]] = OrderedDict()

    @property
    def expiry(self) -> datetime:
        """Of one that is issued now."""
        return now() + self._lifetime

    def issue(self, value: T) -> str:
        self.put(token := f"kvo_{secrets.token_urlsafe(32)}", value)
        return token

    def put(self, token: str, value: T) -> None:
        while self._values and (len(self._values) >= _MOST or next(iter(self._values.values()))[0] < now()):
            self._values.popitem(last=False)
        self._values[digest(token)] = self.expiry, value

    def find(self, token: str) -> T | None:
        found = self._values.get(digest(token))
        return found[1] if found and found[0] > now() else None

    def peek(self, token: str) -> T:
        if (value := self.find(token)) is None:
            raise dead_link()
        return value

    def redeem(self, token: str) -> T:
        value = self.peek(token)
        del self._values[digest(token)]
        return value

    @contextlib.contextmanager
    def redeeming(self, token: str) -> Iterator[T]:
        """Use the ticket up, unless the block fails in a way that is worth another try."""
        self.peek(token)
        taken = self._values.pop(digest(token))
        try:
            yield taken[1]
        except KeyvmError as error:
            if error.retryable:
                self._values[digest(token)] = taken
            raise
