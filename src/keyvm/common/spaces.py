"""Naming a character that looks like a space and is none, as web pages and word processors leave behind."""

import re
import unicodedata

_ODD = "\u00a0\u1680\u2000-\u200b\u202f\u205f\u3000"
# In these places it is meant as syntax, and cannot be part of a value.
_AS_SYNTAX = re.compile(rf"^[ \t-]*([{_ODD}])|^[^#\n]*?[:=]([{_ODD}])|^[ \t]*[\w.-]+([{_ODD}])", re.MULTILINE)
HINT = "Replace it with an ordinary space, and any others like it."


def odd_space_in(text: str) -> tuple[int, str] | None:
    """Return its line and a sentence about it. Ask only about a text that has been refused."""
    if not (found := _AS_SYNTAX.search(text)):
        return None
    character = found[found.lastindex or 0]
    named = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    return text.count("\n", 0, found.end()) + 1, f"it has a {named}, which does not count as a space"
