"""Rate limits, kept as named token buckets."""

import math
import time
from collections.abc import Hashable
from typing import NamedTuple

from cachetools import TLRUCache

from keyvm.common.errors import KeyvmError

_MAX_BUCKETS = 100_000


class Rate(NamedTuple):
    """A bucket holds `limit` tokens, and refills completely in `window_seconds`."""

    limit: int
    window_seconds: int


class Throttle:
    def __init__(self) -> None:
        # This has the time at which each bucket is full again. A full bucket needs no entry.
        self._full_at = TLRUCache[tuple[Hashable, Rate], float](_MAX_BUCKETS, lambda _, full_at, __: full_at)

    def wait_for(self, name: Hashable, rate: Rate) -> int:
        """Return the seconds until the bucket has a token."""
        owed = self._full_at.get((name, rate), 0) - time.monotonic()
        return max(0, math.ceil(owed + rate.window_seconds / rate.limit - rate.window_seconds))

    def take(self, name: Hashable, rate: Rate, count: int = 1) -> None:
        """Take tokens from the bucket. A negative count gives them back."""
        now = time.monotonic()
        full_at = max(now, self._full_at.pop((name, rate), now))
        self._full_at[name, rate] = full_at + count * rate.window_seconds / rate.limit

    def admit(self, things: str, *buckets: tuple[Hashable, Rate]) -> None:
        """Take a token from each bucket. If any is empty, raise `rate_limited` and take none."""
        if seconds := max(self.wait_for(*bucket) for bucket in buckets):
            raise KeyvmError(
                "rate_limited",
                f"There have been too many {things}.",
                hint=f"Try again in {seconds} s.",
                retryable=True,
                details={"retry_after_seconds": seconds},
            )
        for bucket in buckets:
            self.take(*bucket)
