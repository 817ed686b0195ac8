"""Reading git's configuration format as git does (`git_parse_source` in its config.c)."""

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from keyvm.runtimes.sharing.refusals import BadContentError

MAX_BYTES = 4 << 20
_BLANK = re.compile(r"(?:[ \t\r\n]+|[#;][^\n]*)*")
_SECTION = re.compile(r'\[(?!\])([A-Za-z0-9.-]*)(?:[ \t\r]+"((?:[^"\\\n]|\\[^\n])*)")?\]')
_KEY = re.compile(r"([A-Za-z][A-Za-z0-9-]*)[ \t]*([=\n])")
_PIECE = re.compile(r'\\.|[ \t\r]+|[^ \t\r\n"\\#;]+|.', re.DOTALL)
_ESCAPES = {"\n": "", "t": "\t", "b": "\b", "n": "\n", "\\": "\\", '"': '"'}


class Setting(NamedTuple):
    section: str
    subsection: str | None
    key: str
    # A key with no `=` has none, which means true.
    value: str | None

    @property
    def name(self) -> str:
        parts = (self.section, self.subsection, self.key)
        return ".".join(part for part in parts if part is not None)

    @property
    def pattern(self) -> str:
        """The name, with `*` for its subsection."""
        return f"{self.section}.{self.key}" if self.subsection is None else f"{self.section}.*.{self.key}"


Settings = Sequence[Setting]


@functools.lru_cache(maxsize=8)
def parse(content: bytes) -> Settings:
    """Parse settings. Raise BadContentError where git would fail, or cut a name short at a NUL."""
    if len(content) > MAX_BYTES or b"\0" in content:
        raise BadContentError(f"has a NUL byte, or more than {MAX_BYTES >> 20} MiB")
    text = os.fsdecode(content.removeprefix(b"\xef\xbb\xbf")).replace("\r\n", "\n") + "\n\n"
    settings = []
    stem = ""
    at = 0
    while (blank := _BLANK.match(text, at)) and (at := blank.end()) < len(text):
        if header := _SECTION.match(text, at):
            subsection = "" if header[2] is None else "." + re.sub(r"\\(.)", r"\1", header[2])
            stem = header[1].lower() + subsection
            at = header.end()
        elif key := _KEY.match(text, at):
            value, at = _value(text, key.end()) if key[2] == "=" else (None, key.end())
            section, has_subsection, subsection = stem.partition(".")
            settings.append(Setting(section, subsection if has_subsection else None, key[1].lower(), value))
        else:
            raise _malformed(text, at)
    return tuple(settings)


def _value(text: str, start: int) -> tuple[str, int]:
    """Return the value, and where its last line ends."""
    pieces: list[str] = []
    spaces = ""
    is_quoted = False
    for match in _PIECE.finditer(text, start):
        piece = match[0]
        if piece == "\n" and is_quoted:
            break
        if piece == "\n" or (piece in "#;" and not is_quoted):
            return "".join(pieces), text.index("\n", match.start())
        if piece[0] in " \t\r" and not is_quoted:
            spaces = piece if pieces else ""
            continue
        if piece == '"':
            is_quoted = not is_quoted
            piece = ""
        elif piece[0] == "\\":
            if piece[1:] not in _ESCAPES:
                break
            piece = _ESCAPES[piece[1:]]
        if spaces + piece:
            pieces.append(spaces + piece)
        spaces = ""
    raise _malformed(text, start)


def _malformed(text: str, at: int) -> BadContentError:
    line = text.count("\n", 0, at) + 1
    return BadContentError(f"is not valid git configuration at line {line}")


def last_value(settings: Settings, name: str) -> str | None:
    return next((one.value for one in reversed(settings) if one.name == name), None)
