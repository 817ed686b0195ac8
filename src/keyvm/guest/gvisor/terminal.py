"""Making up for what gVisor's terminals get wrong."""

import signal
import termios

from keyvm.guest.terminal import Terminal

_SIGNAL_KEYS = (termios.VINTR, termios.VSUSP, termios.VQUIT)
# No UTF-8 text has this byte.
_NO_KEY = b"\xff"


class GvisorTerminal(Terminal):
    def resize(self, rows: int, cols: int) -> None:
        """Signal the whole group, since gVisor sends no SIGWINCH and names no foreground process."""
        super().resize(rows, cols)
        if self.takes_input:
            self._group.signal_all(signal.SIGWINCH)

    def _write_stdin(self) -> None:
        """Let an editor have Ctrl-C and its like, which gVisor turns into signals even in raw mode."""
        if (master := self._stdin) is None:
            return
        *modes, keys = termios.tcgetattr(master)
        if modes[3] & termios.ISIG or not any(keys[key] in self._stdin_backlog for key in _SIGNAL_KEYS):
            super()._write_stdin()
            return
        others = [_NO_KEY if number in _SIGNAL_KEYS else key for number, key in enumerate(keys)]
        termios.tcsetattr(master, termios.TCSANOW, [*modes, others])
        super()._write_stdin()
        # The program may have changed its modes in answer.
        if self._stdin is not None and (now := termios.tcgetattr(master))[-1] == others:
            termios.tcsetattr(master, termios.TCSANOW, [*now[:-1], keys])
