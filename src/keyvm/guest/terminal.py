"""A session whose command has a pseudo-terminal. All that it shows is its `stdout`."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections import deque

from keyvm.guest.session import Session
from keyvm.guest.users import User
from keyvm.protocol.messages import RefusalError

_TIOCGPTN = 0x80045430
_TIOCSPTLCK = 0x40045431
_IUTF8 = 0o40000
_QUIET_SECONDS = 0.4
# A terminal gives 4 KiB for each read and holds 64, so this many bytes make a drain read it all.
_DRAIN_BYTES = 4 << 20


class Terminal(Session):
    _STOP_SIGNAL = signal.SIGHUP

    def _open_stdio(self, user: User, with_stdin: bool, child_ends: contextlib.ExitStack) -> str:
        self._typed: deque[str] = deque(maxlen=256)
        master = self._pipes["stdout"] = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        self._stdin = os.dup(master)
        fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
        (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
        path = f"/dev/pts/{number}"
        os.chown(path, user.uid, -1)
        # The device is held until the command has it, so that the master does not read as ended.
        device = os.open(path, os.O_RDWR | os.O_NOCTTY)
        child_ends.callback(os.close, device)
        modes = termios.tcgetattr(device)
        termios.tcsetattr(device, termios.TCSANOW, [modes[0] | _IUTF8, *modes[1:]])
        self.resize(self._fields["rows"], self._fields["cols"])
        self._loop.add_reader(master, self._read, "stdout")
        return path

    def _widen(self, name: str) -> None:
        pass

    def _pipe_size(self, name: str) -> int:
        return _DRAIN_BYTES

    def resize(self, rows: int, cols: int) -> None:
        self.remark(rows=rows, cols=cols)
        if self._stdin is not None:
            termios.tcsetwinsize(self._stdin, (rows, cols))

    def type(self, input_id: str, data: bytes) -> None:
        """Type all of the data or none of it, and only once for each id."""
        if not self.takes_input:
            raise RefusalError("conflict", "terminal_closed", "The terminal has ended.", "Open another.")
        if input_id in self._typed:
            return
        if len(data) > self.room_for_input:
            message = "The terminal's program has not read its earlier input."
            raise RefusalError("conflict", "terminal_input_full", message, "Wait, or send less.")
        self._typed.append(input_id)
        self.give_input(data, close=False)

    async def wait_for_output(self, offset: int, limit: int) -> None:
        """Wait until there is enough output after the offset, or until there is some and it has paused."""
        output = self.outputs["stdout"]
        with contextlib.suppress(TimeoutError):
            while not self.ended.is_set() and output.size - offset < limit:
                self.changed.clear()
                await asyncio.wait_for(self.changed.wait(), _QUIET_SECONDS if output.size > offset else None)

    def _finish(self, result: dict[str, object]) -> None:
        super()._finish(result)
        # Closing the master hangs up on whatever still has the terminal.
        for master in self._pipes.values():
            self._loop.remove_reader(master)
            os.close(master)
        self._pipes.clear()
