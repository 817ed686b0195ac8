"""Finding and replacing instructions in runsc, an x86-64 program that Go has built."""

import re
import struct
from dataclasses import dataclass

_PACKAGES = "gvisor.dev/gvisor/pkg/sentry/"
_PAGE = 4096
_LOAD = 1
_EXECUTABLE = 1
_WRITABLE = 2
# This starts the table of functions that Go has written into every program since version 1.20.
_GO_TABLE = re.compile(rb"\xf1\xff\xff\xff\0\0[\x01\x04]\x08")


class UnexpectedCodeError(Exception):
    """The executable was not built as the one that a change was written for."""


@dataclass(frozen=True)
class _Segment:
    offset: int
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def page_end(self) -> int:
        return -(-self.end // _PAGE) * _PAGE


def _segment(header: bytes | bytearray, flag: int) -> _Segment:
    table, entry_bytes, count = struct.unpack_from("<Q14xHH", header, 32)
    for at in range(table, table + entry_bytes * count, entry_bytes):
        kind, flags, offset, address, _, _, size = struct.unpack_from("<IIQQQQQ", header, at)
        if kind == _LOAD and flags & flag:
            return _Segment(offset, address, size)
    raise UnexpectedCodeError("a segment is missing")


def spare_variable(header: bytes | bytearray) -> int:
    """Return a place for four bytes, among the unused bytes that end the program's last page of variables."""
    variables = _segment(header, _WRITABLE)
    if variables.page_end - variables.end < 4:
        raise UnexpectedCodeError("no room for a variable")
    return variables.page_end - 4


class Executable:
    def __init__(self, content: bytes) -> None:
        self.content = bytearray(content)
        self._code = _segment(content, _EXECUTABLE)
        self._free = self._code.end

    def _offset(self, address: int) -> int:
        return address - self._code.address + self._code.offset

    def function(self, name: str) -> range:
        """Return the addresses of a function, which is named by its path below gVisor's `sentry`."""
        for table in (found.start() for found in _GO_TABLE.finditer(self.content)):
            count, _, text, names, _, _, _, functions = struct.unpack_from("<8Q", self.content, table + 8)
            if not self._code.address <= text < self._code.end:
                continue
            wanted = self.content.find(f"\0{_PACKAGES}{name}\0".encode(), table + names) + 1 - table - names
            for at in range(table + functions, table + functions + 8 * count, 8):
                start, record, end = struct.unpack_from("<III", self.content, at)
                if struct.unpack_from("<I", self.content, table + functions + record + 4)[0] == wanted:
                    return range(text + start, text + end)
        raise UnexpectedCodeError(f"there is no function {name}")

    def find(self, name: str, before: str, wanted: str, after: str = "") -> range:
        """Return where `wanted` is. All three are hexadecimal, and `..` stands for any byte."""
        function = self.function(name)
        parts = (
            re.sub(r"(\w\w)|\.(\.)", _as_pattern, one.replace(" ", "")) for one in (before, wanted, after)
        )
        code = self.content[self._offset(function.start) : self._offset(function.stop)]
        found = list(re.finditer("{}({}){}".format(*parts).encode(), code, re.DOTALL))
        if len(found) != 1:
            raise UnexpectedCodeError(f"{name} has other instructions")
        return range(function.start + found[0].start(1), function.start + found[0].end(1))

    def loaded_from(self, instruction: range) -> int:
        """Return the address that an instruction names, relative to its own end, in its last four bytes."""
        distance: int = struct.unpack_from("<i", self.content, self._offset(instruction.stop - 4))[0]
        return instruction.stop + distance

    def write(self, address: int, code: bytes) -> None:
        self.content[self._offset(address) : self._offset(address) + len(code)] = code

    def replace(self, place: range, code: bytes) -> None:
        """Replace code by a jump to longer code after the last function, where Go never preempts a thread."""
        start = self._free
        code += b"\xe9" + struct.pack("<i", place.stop - (start + len(code) + 5))
        padding = self.content[self._offset(start) : self._offset(start) + len(code)]
        if start + len(code) > self._code.page_end or any(padding):
            raise UnexpectedCodeError("no room for more code")
        self._free += len(code)
        self.write(start, code)
        self.write(
            place.start, (b"\xe9" + struct.pack("<i", start - place.start - 5)).ljust(len(place), b"\x90")
        )


def _as_pattern(byte: re.Match[str]) -> str:
    return rf"\x{byte[1]}" if byte[1] else "."
