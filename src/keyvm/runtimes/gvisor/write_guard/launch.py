"""The write guard's command line, and the seccomp filter that chooses which system calls wait for it."""

import json
import os
import struct
import sys
from typing import Any

from keyvm.runtimes.gvisor.folder import GvisorFolder

# The guard may not write compiled modules, and would otherwise compile its own at each wake.
from keyvm.runtimes.host.architecture import this_architecture

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_GREATER = 0x25
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_HOLD = (_RETURN, 0, 0, 0x7FC00000)
_STATX_SIZE = 0x200
_NEW_LISTENER = 8
_MAP_POPULATE = 0x8000
_MADV_POPULATE_WRITE = 23
# A call that can take more memory than this waits for the guard.
_LARGE_BYTES = 8 << 20
_ALWAYS_HELD = """preadv2 pwrite64 pwritev pwritev2 ftruncate fstatfs mkdirat mknodat symlinkat linkat
    renameat renameat2 fchmod fchownat"""

Instruction = tuple[int, int, int, int]


def _hold_if(argument: int, jump: int, value: int, *, negated: bool = False) -> list[Instruction]:
    outcomes = [_ALLOW, _HOLD] if negated else [_HOLD, _ALLOW]
    return [(_LOAD, 0, 0, 16 + 8 * argument), (jump, 0, 1, value), *outcomes]


def _hold_large_if(argument: int, jump: int, value: int) -> list[Instruction]:
    """Hold a call whose second argument is a large length, if another argument passes this test."""
    upper_half_is_set = [(_LOAD, 0, 0, 16 + 8 + 4), (_JUMP_IF_EQUAL, 1, 0, 0), _HOLD]
    is_large = [*upper_half_is_set, *_hold_if(1, _JUMP_IF_GREATER, _LARGE_BYTES)]
    return [(_LOAD, 0, 0, 16 + 8 * argument), (jump, 1, 0, value), _ALLOW, *is_large]


def _filter(numbers: dict[str, int], for_shares: list[str]) -> bytes:
    """Build the filter. A held call costs a switch to the guard and back, so most reads are let through."""
    rules = {name: [_HOLD] for name in (*_ALWAYS_HELD.split(), *for_shares)}
    rules["openat"] = (
        _hold_if(2, _JUMP_IF_ANY_BIT, os.O_PATH, negated=True)
        if for_shares
        else _hold_if(2, _JUMP_IF_ANY_BIT, os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    )
    # gVisor asks for the size alone only just before it appends.
    rules["statx"] = _hold_if(3, _JUMP_IF_EQUAL, _STATX_SIZE)
    # gVisor also punches holes into its own memory with this call, and those need no verdict.
    rules["fallocate"] = _hold_if(1, _JUMP_IF_EQUAL, 0)
    rules["pread64"] = _hold_if(2, _JUMP_IF_GREATER, _LARGE_BYTES)
    rules["mmap"] = _hold_large_if(3, _JUMP_IF_ANY_BIT, _MAP_POPULATE)
    rules["madvise"] = _hold_large_if(2, _JUMP_IF_EQUAL, _MADV_POPULATE_WRITE)
    rules["seccomp"] = _hold_if(1, _JUMP_IF_ANY_BIT, _NEW_LISTENER)
    program = [(_LOAD, 0, 0, 0)]
    for name, rule in rules.items():
        program += [(_JUMP_IF_EQUAL, 0, len(rule), numbers[name]), *rule]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, _ALLOW))


def write_guard_command(files: GvisorFolder, epoch_address: int, shares: dict[str, Any] | None) -> list[str]:
    """Return what to put before the jail. `shares` are the settings of the mount guard."""
    architecture = this_architecture()
    numbers = architecture.system_calls | architecture.disk_calls
    for_shares = shares["held_calls"] if shares else []
    settings = {
        "numbers": numbers,
        "description": str(files.description),
        "state": str(files.state),
        "large_bytes": _LARGE_BYTES,
        "usage": str(files.disk_usage),
        "epoch": [epoch_address, files.epoch()],
        "shares": shares,
        "held_for_shares": for_shares,
    }
    arguments = [json.dumps(settings), _filter(numbers, for_shares).hex(), str(numbers["seccomp"])]
    return [sys.executable, "-B", "-P", "-m", "keyvm.runtimes.gvisor.write_guard", *arguments]
