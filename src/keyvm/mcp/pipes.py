"""A server's stdin and stdout, which are served from before the MCP SDK has been imported."""

import collections
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable

from keyvm.mcp.opening import Opening

# The thread that answers early must not wait long for the one that imports.
_SWITCH_SECONDS = 0.0005


class Pipes:
    """This takes the two streams for the protocol alone, so that no child or `print` can disturb it."""

    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self._opening = Opening()
        self._writing = threading.Lock()
        # The lines wait here for the server. An empty one is the end of stdin.
        self.lines: collections.deque[str] = collections.deque()
        self.on_line: Callable[[], object] = lambda: None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))
        sys.setswitchinterval(_SWITCH_SECONDS)
        threading.Thread(target=self._read, name="keyvm-stdin", daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._incoming:
                if answer := self._opening.answer_early(line):
                    self._write(answer)
                self._deliver(line)
        self._deliver("")

    def _deliver(self, line: str) -> None:
        self.lines.append(line)
        self.on_line()

    def send(self, line: str) -> None:
        self._write(self._opening.pass_on(line))

    def _write(self, line: str) -> None:
        with self._writing:
            self._outgoing.write(line.encode())
            self._outgoing.flush()


@functools.cache
def take_pipes() -> Pipes:
    return Pipes()
