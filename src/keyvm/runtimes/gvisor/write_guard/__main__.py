"""Usage: write_guard SETTINGS_JSON FILTER_HEX SECCOMP_NUMBER COMMAND...

Every wake waits for the command, so that is started before anything else is imported.
"""

import _thread
import ctypes
import os
import struct
import sys

_SET_NO_NEW_PRIVILEGES = 38
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
# With this flag, new in Linux 5.19, a signal cannot repeat a call that the guard has performed.
_WAIT_KILLABLE = 32
_INSTRUCTION_BYTES = 8


def _install(program: bytes, seccomp_number: int) -> int:
    """Filter this thread and all that it starts, and return the descriptor on which held calls arrive."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_long, (_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(code))
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        listener: int = libc.syscall(*map(ctypes.c_long, (seccomp_number, _SET_MODE_FILTER, flags)), header)
        if listener >= 0:
            return listener
    raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def main(settings: str, program: str, seccomp_number: str, *command: str) -> None:
    listeners: list[int] = []
    started = _thread.allocate_lock()
    started.acquire()

    def run_command() -> None:
        try:
            listeners.append(_install(bytes.fromhex(program), int(seccomp_number)))
            jail = os.posix_spawnp(command[0], command, os.environ)
            started.release()
            os.waitpid(jail, 0)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        os._exit(0)

    _thread.start_new_thread(run_command, ())
    started.acquire()
    from keyvm.runtimes.gvisor.write_guard.calls import serve

    serve(listeners[0], settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
