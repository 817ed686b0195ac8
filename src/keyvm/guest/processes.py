"""Starting children and, as process 1, reaping everything that ends."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
from collections.abc import Callable, Iterator

from keyvm.guest.users import User

_MAX_ARGUMENT_BYTES = 128 * 1024 - 1
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# A fork bomb leaves orphans faster than they can be reaped.
_REAPED_AT_ONCE = 8


class Processes:
    def __init__(self) -> None:
        self._on_exit: dict[int, Callable[[int], object]] = {}
        self._real_user: User | None = None
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for _ in range(_REAPED_AT_ONCE):
                if not (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    return
                if on_exit := self._on_exit.pop(ended[0], None):
                    on_exit(os.waitstatus_to_exitcode(ended[1]))
            asyncio.get_running_loop().call_soon(self._reap)

    def spawn(
        self,
        argv: list[str],
        *,
        env: dict[str, str],
        cwd: str,
        user: User,
        stdio: tuple[int, int, int] | str,
        on_exit: Callable[[int], object],
    ) -> int:
        """Start a child, or raise OSError.

        `stdio` may name a terminal. `on_exit` gets the exit code, or the negated number of a signal.
        """
        actions: list[tuple[object, ...]] = []
        if isinstance(stdio, str):
            # The first terminal that a new session opens becomes its controlling one.
            actions = [(os.POSIX_SPAWN_OPEN, 0, stdio, os.O_RDWR, 0)]
            stdio = (0, 0, 0)
        actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(stdio)]
        self._become_really(user)
        with contextlib.ExitStack() as stack:
            stack.callback(self._after_spawn)
            stack.enter_context(_inside(cwd))
            program = argv[0] if "/" in argv[0] else shutil.which(argv[0], path=env.get("PATH", ""))
            if not program:
                raise FileNotFoundError(errno.ENOENT, "Program not found on PATH", argv[0])
            argv, env = _fit_long_script(argv, env)
            pid = os.posix_spawn(
                program,
                argv,
                env,
                file_actions=actions,
                setsid=True,
                resetids=True,
                setsigdef=_IGNORED_BY_PYTHON,
            )
        self._on_exit[pid] = on_exit
        return pid

    def _after_spawn(self) -> None:
        """Leave the real ids as they are, since Linux lets no unhandled signal reach process 1."""

    def _become_really(self, user: User) -> None:
        """Set the real ids only. The agent stays root, and `resetids` turns the child into the user.

        That allows posix_spawn, which is several times quicker than forking the interpreter.
        """
        if user != self._real_user:
            os.setgroups([user.gid, *user.groups])
            os.setresgid(user.gid, -1, -1)
            os.setresuid(user.uid, -1, -1)
            self._real_user = user


@contextlib.contextmanager
def _inside(folder: str) -> Iterator[None]:
    os.chdir(folder)
    try:
        # access() checks the real ids, which are the user's.
        if not os.access(".", os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), folder)
        yield
    finally:
        os.chdir("/")


def _fit_long_script(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Pass a long `bash -c` script in pieces, since the kernel limits one argument to 128 KiB."""
    is_script = len(argv) >= 3 and os.path.basename(argv[0]) == "bash" and argv[1] in ("-c", "-lc")
    if not is_script or len(os.fsencode(argv[2])) <= _MAX_ARGUMENT_BYTES:
        return argv, env
    step = _MAX_ARGUMENT_BYTES // 5
    pieces = {f"KEYVM_SCRIPT_{at}": argv[2][at : at + step] for at in range(0, len(argv[2]), step)}
    joined = "".join(f"${name}" for name in pieces)
    return [*argv[:2], f'eval "unset {" ".join(pieces)}; {joined}"', *argv[3:]], env | pieces
