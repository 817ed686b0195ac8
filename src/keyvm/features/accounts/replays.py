"""Idempotency keys of the requests that people make. An answer may have a secret, so only memory keeps it."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from keyvm.features.accounts.tickets import Tickets
from keyvm.store.marks import key_reused

T = TypeVar("T")


class Replays:
    def __init__(self) -> None:
        self._answers = Tickets[tuple[bytes, Any]](minutes=10)
        self._lock = asyncio.Lock()

    async def once(self, name: str, request: bytes, make: Callable[[], Awaitable[T]]) -> T:
        fingerprint = hashlib.sha256(request).digest()
        async with self._lock:
            if not (earlier := self._answers.find(name)):
                self._answers.put(name, earlier := (fingerprint, await make()))
        if earlier[0] != fingerprint:
            raise key_reused()
        answer: T = earlier[1]
        return answer
