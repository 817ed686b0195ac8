"""Which open files of host folders a save on gVisor keeps a copy of. Both ends apply this rule."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

MAX_COPIED_BYTES = 256 << 20

Key = TypeVar("Key", bound=Hashable)


def files_to_copy(sizes: Mapping[Key, int]) -> set[Key]:
    """Return the smallest files, as many as fit together."""
    chosen = set()
    total = 0
    for key in sorted(sizes, key=sizes.__getitem__):
        total += sizes[key]
        if total <= MAX_COPIED_BYTES:
            chosen.add(key)
    return chosen
