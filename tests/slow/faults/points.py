"""The other end of KEYVM_FAULT_PORT: it lists the steps that a daemon reaches, and acts at one of them."""

import contextlib
import socket
import threading
import time


class Points:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._acting = threading.Lock()
        self.arm()
        threading.Thread(target=self._serve, daemon=True).start()

    def arm(self, step=None, action=None):
        """A step is a name and how often it has been reached. The daemon stands still during the action."""
        with self._acting:
            self.reached, self._step, self._action = [], step, action
            self._armed_at, self.seconds_to_step = time.monotonic(), 0

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, connection.makefile() as lines, self._acting:
                    name = lines.readline().strip()
                    self.reached.append((name, 1 + sum(name == one for one, _ in self.reached)))
                    if self.reached[-1] == self._step:
                        self.seconds_to_step = time.monotonic() - self._armed_at
                        self._action()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
