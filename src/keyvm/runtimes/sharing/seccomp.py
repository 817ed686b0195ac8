"""Having the kernel hold a process's system calls until we have judged them (seccomp_unotify(2))."""

import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

PRETEND = -1

_NEW_LISTENER = 8
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
# With this flag, which Linux has had since 5.19, a signal cannot repeat a call that we have performed.
_WAIT_KILLABLE = 32
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_ADD_DESCRIPTOR = 0x40182103
_SET_LISTENER_FLAGS = 0x40082104
_WAKE_ON_SAME_PROCESSOR = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_NEW_DESCRIPTOR = struct.Struct("QIIII")


class Held(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


class Returned(NamedTuple):
    """We have performed the call, and this is its result."""

    value: int


class Opened(NamedTuple):
    """The call returns a copy of this descriptor of ours, which is then closed."""

    descriptor: int


# A number lets the call go ahead (0), fails it with that errno, or skips it and reports success (PRETEND).
Verdict = int | Returned | Opened


def hold_calls(seccomp_number: int, numbers: Iterable[int]) -> int:
    """Hold the calls of this thread and of all that it starts. Return the listening descriptor."""
    program = [(_LOAD_NUMBER, 0, 0, 0)]
    for number in numbers:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc = ctypes.CDLL(None, use_errno=True)
    word = ctypes.c_long
    libc.prctl(*map(word, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        listener: int = libc.syscall(*map(word, (seccomp_number, _SET_MODE_FILTER, flags)), header)
        if listener >= 0:
            answer_on_the_same_processor(listener)
            return listener
    raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def answer_on_the_same_processor(listener: int) -> None:
    """Make held calls several times faster, on Linux 6.6 and later."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SET_LISTENER_FLAGS, _WAKE_ON_SAME_PROCESSOR)


def next_held(listener: int) -> Held:
    while True:
        buffer = bytearray(_NOTIFICATION.size)
        # ENOENT: the caller was interrupted or killed meanwhile.
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            fcntl.ioctl(listener, _RECEIVE, buffer)
            identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
            return Held(identity, thread, number, tuple(arguments))


def _hand_over(listener: int, call: Held, descriptor: int) -> int | Returned:
    try:
        request = bytearray(_NEW_DESCRIPTOR.pack(call.id, 0, descriptor, 0, os.O_CLOEXEC))
        return Returned(fcntl.ioctl(listener, _ADD_DESCRIPTOR, request))
    except OSError as error:
        return error.errno or 1
    finally:
        os.close(descriptor)


def release(listener: int, call: Held, verdict: Verdict) -> None:
    if isinstance(verdict, Opened):
        verdict = _hand_over(listener, call, verdict.descriptor)
    if isinstance(verdict, Returned):
        response = _RESPONSE.pack(call.id, verdict.value, 0, 0)
    else:
        response = _RESPONSE.pack(call.id, 0, -max(verdict, 0), 0 if verdict else _CONTINUE)
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, bytearray(response))
