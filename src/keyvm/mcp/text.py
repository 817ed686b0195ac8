"""Fits bytes into a result. They are cut between characters, and measured as the JSON that they become."""

import codecs
from collections.abc import Sequence

from keyvm.mcp.results import as_json
from keyvm.mcp.tool import Fields

BUDGET = 16 * 1024
LONGEST_CHARACTER = 4


def decode(data: bytes) -> str:
    return data.decode(errors="replace")


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def cost(data: bytes) -> int:
    return len(as_json(decode(data)).encode()) - 2


def without_cut_end(data: bytes) -> bytes:
    """Drop the first bytes of a last character whose rest comes later."""
    return data[: codecs.utf_8_decode(data, "replace", False)[1]]


def without_cut_start(data: bytes) -> bytes:
    """Drop the last bytes of a first character that began earlier."""
    start = 0
    while start < min(len(data), LONGEST_CHARACTER - 1) and data[start] & 0xC0 == 0x80:
        start += 1
    return data[start:]


def fit_start(data: bytes, budget: int) -> bytes:
    while (spent := cost(data)) > budget:
        data = without_cut_end(data[: len(data) * budget // spent])
    return data


def fit_end(data: bytes, budget: int) -> bytes:
    while (spent := cost(data)) > budget:
        data = without_cut_start(data[len(data) - len(data) * budget // spent :])
    return data


def share(first: int, second: int) -> tuple[int, int]:
    """Split the budget between two texts of these costs: half each, plus what the other leaves."""
    return BUDGET - min(second, BUDGET // 2), BUDGET - min(first, BUDGET // 2)


def fit_items(items: Sequence[Fields]) -> list[Fields]:
    """Return the leading items that fit, and at least one, so that paging moves on."""
    spent = 0
    for count, item in enumerate(items):
        spent += len(as_json(item).encode()) + 1
        if count and spent > BUDGET:
            return list(items[:count])
    return list(items)
