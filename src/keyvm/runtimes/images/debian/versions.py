"""Ordering Debian's version numbers, by section 5.6.12 of its policy."""

import itertools
import operator
import re

_RELATIONS = {"<<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">>": operator.gt}
_END = ((0,), 0)


def _runs(text: str) -> list[tuple[tuple[int, ...], int]]:
    """Split text into pairs of a word and a number. A tilde sorts first, then the end, then letters."""
    return [
        (
            (*(-1 if one == "~" else ord(one) + 256 * (not one.isalpha()) for one in others), 0),
            int(digits or 0),
        )
        for others, digits in re.findall(r"(\D*)(\d*)", text)
    ]


def _parts(version: str) -> tuple[str, ...]:
    found = re.fullmatch(r"(?:(\d+):)?(.*?)(?:-([^-]*))?", version, re.DOTALL)
    assert found, "the pattern matches any text"
    return found.groups("")


def compare(first: str, second: str) -> int:
    for one, other in zip(_parts(first), _parts(second), strict=True):
        for left, right in itertools.zip_longest(_runs(one), _runs(other), fillvalue=_END):
            if left != right:
                return -1 if left < right else 1
    return 0


def holds(version: str, relation: str, bound: str) -> bool:
    return bool(_RELATIONS[relation](compare(version, bound), 0))
