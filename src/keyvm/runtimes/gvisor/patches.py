"""Five small changes to Debian's runsc 20240729, made in a copy of its executable.

That release has no option for any of them, and no newer one is packaged. They are made only if every function
has exactly the instructions that are expected, and none touches a permission check or a filter.
"""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

_GOFER = "gvisor.dev/gvisor/pkg/sentry/fsimpl/gofer."
_PAGE = 4096
# This is the ELF type and machine of an x86-64 program with fixed addresses, which the new code relies on.
_FIXED_X86_64 = struct.pack("<HH", 2, 62)
_LOAD = 1
_EXECUTABLE = 1
_WRITABLE = 2
# This starts the table of functions that Go has written into every program since version 1.20.
_GO_TABLE = re.compile(rb"\xf1\xff\xff\xff\0\0[\x01\x04]\x08")
_HEADER_BYTES = 4096
EPOCHS = 1 << 20
# Raise it with any change to this file, so that the copy is made again.
REVISION = 3
_RELEASE = b"20240729"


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


def _epoch_address(header: bytes | bytearray) -> int:
    """Return a place for the epoch, in the unused bytes that end the program's last page of variables."""
    variables = _segment(header, _WRITABLE)
    if variables.page_end - variables.end < 4:
        raise UnexpectedCodeError("no room for a variable")
    return variables.page_end - 4


class _Program:
    def __init__(self, content: bytes) -> None:
        self.content = bytearray(content)
        self._code = _segment(content, _EXECUTABLE)
        self._free = self._code.end

    def _offset(self, address: int) -> int:
        return address - self._code.address + self._code.offset

    def function(self, name: str) -> range:
        """Return the addresses of a function of gVisor's file system."""
        for table in (found.start() for found in _GO_TABLE.finditer(self.content)):
            count, _, text, names, _, _, _, functions = struct.unpack_from("<8Q", self.content, table + 8)
            if not self._code.address <= text < self._code.end:
                continue
            wanted = self.content.find(f"\0{_GOFER}{name}\0".encode(), table + names) + 1 - table - names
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


def _save_deleted_files(program: _Program) -> None:
    """Empty the function that refuses to save a deleted file. `held` then makes the image restorable."""
    program.write(program.function("(*dentry).beforeSave").start, b"\xc3")  # ret


def _keep_inode_numbers(program: _Program) -> None:
    """gVisor numbers files in the order in which it meets them, and forgets that order at a restore.

    Here the number is the host's, with the epoch and, for a file on another device than its mount's root, a
    hash of that device in the bits above 32.
    """
    program.find("(*filesystem).restoreRoot", "", "4c8b82 b8000000 4d8b88 40080000")  # fs.root is at 0xb8
    program.find("(*directfsDentry).restoreFile", "", "48895148 44894150 44894954")  # d.inoKey is at 0x48
    program.find("(*filesystem).inoFromKey", "", "48895c2460 894c2468 897c246c")  # key is at rsp+0x60
    place = program.find(
        "(*filesystem).inoFromKey",
        "ba01000000 488b742458",  # mov edx, 1; mov rsi, fs
        "f0480fc196 18010000",  # lock xadd [rsi+lastIno], rdx
        "4889542428 488b9e",  # rdx is kept, and rbx is loaded again. The function then adds 1 to rdx.
    )
    code = (
        "8b1425" + struct.pack("<I", _epoch_address(program.content)).hex(),  # mov edx, [epoch]
        "488b9e b8000000",  # mov rbx, [rsi+root]
        "4885db",  # test rbx, rbx: there is no root while the root itself is numbered
        "741a",  # jz same_device
        "488b5b50",  # mov rbx, [rbx+inoKey.device]
        "483b5c2468",  # cmp rbx, key.device
        "740f",  # je same_device
        "48695c2468 b179379e",  # imul rbx, key.device, 0x9e3779b1
        "48c1eb14",  # shr rbx, 20
        "31da",  # xor edx, ebx
        "81e2 ffff0f00",  # same_device: and edx, EPOCHS - 1
        "ffc2",  # inc edx: the numbers below 2**32 are those of pipes and sockets
        "48c1e220",  # shl rdx, 32
        "4803542460",  # add rdx, key.ino
        "48ffca",  # dec rdx
    )
    program.replace(place, bytes.fromhex("".join(code)))


def _report_failed_changes(program: _Program) -> None:
    """In a shared mount, gVisor reports success for a chmod, chown or truncate that the host refused."""
    place = program.find(
        "(*dentry).setStat",
        "31c9 31d2 31db 488b7028 837e5002 75..",  # failureErr is in rdx and rbx; if the mount is shared:
        "440f11bc24 b0000000",  # return nil
    )
    program.replace(place, bytes.fromhex("48899424 b0000000 48899c24 b8000000"))  # return failureErr


def _rename_without_replacing(program: _Program) -> None:
    """In a shared mount, gVisor refuses RENAME_NOREPLACE, although it goes on to look for the target."""
    place = program.find("(*filesystem).RenameAt", "837e5002", "75", ".. 0fbae300")
    program.write(place.start, b"\xeb")  # jne becomes jmp


def _close_written_files(program: _Program) -> None:
    """gVisor caches a closed file's descriptor, and the host cannot run a file that is open for writing.

    Here such a file of a share leaves the cache at once. Only the root has the option overlayfsStaleRead.
    """
    program.find("(*dentry).refreshSizeLocked", "", "83b8 4c020000 00 0f8c")  # d.writeFD is at 0x24c
    program.find("(*dentry).ensureSharedHandle", "", "488b7028 0fb6766a")  # the option is at d.fs+0x6a
    place = program.find(
        "(*dentry).checkCachingLocked",
        "5dc3 488b8424 18010000 e8........",  # mov rax, d; call IsEvictable
        "0f1f4000 84c0",  # nop; test al, al
        "74.. 488b8424 18010000 4883c05c",
    )
    code = (
        "488b8c24 18010000",  # mov rcx, d
        "83b9 4c020000 00",  # cmp dword [rcx+writeFD], 0
        "7c0c",  # jl done
        "488b4928",  # mov rcx, [rcx+fs]
        "80796a00",  # cmp byte [rcx+overlayfsStaleRead], 0
        "7502",  # jne done
        "b001",  # mov al, 1
        "84c0",  # done: test al, al
    )
    program.replace(place, bytes.fromhex("".join(code)))


def patch(content: bytes) -> bytes:
    """Return the changed executable, or raises UnexpectedCodeError.

    It gets all of the changes or none, since they and the package `held` have only been run together.
    """
    if content[16:20] != _FIXED_X86_64:
        raise UnexpectedCodeError("it is not an x86-64 program with fixed addresses")
    if _RELEASE not in content:
        raise UnexpectedCodeError("it is another release")
    program = _Program(content)
    _save_deleted_files(program)
    _keep_inode_numbers(program)
    _report_failed_changes(program)
    _rename_without_replacing(program)
    _close_written_files(program)
    return bytes(program.content)


def inode_number(host_number: int, epoch: int, device: int = 0) -> int:
    """Return the number that the guest sees for a file. The device is given for a file in a share."""
    key = os.major(device) << 32 | os.minor(device)
    return host_number + ((epoch ^ (key * (0x9E3779B1 - (1 << 32)) >> 20)) % EPOCHS + 1 << 32)


def epoch_address(runsc: Path) -> int:
    """Return where in a patched kernel's memory the guard puts the epoch."""
    with runsc.open("rb") as file:
        return _epoch_address(file.read(_HEADER_BYTES))
