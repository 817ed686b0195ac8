"""A daemon that starts from a process which has its imports already, since they take most of a start."""

import multiprocessing
import os

from harness import Daemon, wait_until

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["keyvm.server.daemon", "sqlalchemy.dialects.sqlite", "uvloop", __name__])


def _serve(env):
    from keyvm.common.home import Home
    from keyvm.server.daemon import serve

    os.environ.clear()
    os.environ.update(env)
    home = Home.from_environment()
    os.dup2(os.open(home.daemon_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    serve(home)


class ForkedDaemon(Daemon):
    _process = None

    def is_alive(self):
        return bool(self._process and self._process.is_alive())

    def start(self):
        self.home.mkdir(exist_ok=True)
        self._process = process = _FORKS.Process(target=_serve, args=[self.env])
        process.start()
        wait_until(lambda: not process.is_alive() or self._address().get("pid") == process.pid, "a start")
        assert process.is_alive(), self.log
        self.api.get("/v1/health").raise_for_status()
        return self

    def kill(self, *number):
        super().kill(*number)
        self._process.join()
