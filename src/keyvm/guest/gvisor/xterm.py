"""The stand-in for xterm, which would try for ever to open /dev/tty. It is given an open terminal."""

import contextlib
import os
import signal
import sys
import termios
from typing import Any

_REAL = "/usr/bin/xterm"


def _run_inside(terminal: int, modes: list[Any], command: list[str]) -> None:
    # xterm first writes its window's id there.
    window = str(int(os.read(terminal, 100), 16))
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    os.login_tty(terminal)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    command = ["sh", "-c", *command] if len(command) == 1 else command or [os.environ.get("SHELL", "sh")]
    env = {name: value for name, value in os.environ.items() if (name, value) != ("PAGER", "cat")}
    os.execvpe(command[0], command, env | {"TERM": "xterm", "WINDOWID": window})


def main() -> None:
    arguments = sys.argv[1:]
    split = arguments.index("-e") if "-e" in arguments else len(arguments)
    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    modes = termios.tcgetattr(terminal)
    termios.tcsetattr(terminal, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
    os.set_inheritable(master, True)
    xterm = os.posix_spawn(
        _REAL, ["xterm", *arguments[:split], f"-S{os.ttyname(terminal)}/{master}"], os.environ
    )
    if not (inside := os.fork()):
        os.close(master)
        _run_inside(terminal, modes, arguments[split + 1 :])
    # Here neither end of a terminal learns that the other has closed.
    ended, status = os.wait()
    if ended == xterm:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(inside, signal.SIGHUP)
        os.kill(inside, signal.SIGHUP)
        sys.exit(os.waitstatus_to_exitcode(status))
    if "-hold" not in arguments[:split]:
        os.kill(xterm, signal.SIGTERM)
    os.wait()


if __name__ == "__main__":
    main()
