"""`keyvm ws shell`, `ps` and `kill`."""

import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, print_json, printable, run_async
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import AsyncClient
    from keyvm.client.resources.terminals import AsyncTerminals

# ssh uses the same exit code for its own failures.
_OWN_FAILURE = 255
_SIZE_POLL_SECONDS = 0.1
# Debian's base system has terminfo for these types. An image may know no other.
_KNOWN_TERMINALS = (
    "xterm",
    "xterm-256color",
    "screen",
    "screen-256color",
    "tmux-256color",
    "linux",
    "vt100",
    "dumb",
)


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    if sys.platform == "win32":
        import ctypes

        console = ctypes.windll.kernel32
        mode = ctypes.c_ulong()
        with contextlib.ExitStack() as undo:
            # Input arrives only as escape sequences, and those in the output are interpreted.
            for stream, raw in ((-10, 0x200), (-11, 0xF)):
                console.GetConsoleMode(handle := console.GetStdHandle(stream), ctypes.byref(mode))
                undo.callback(console.SetConsoleMode, handle, mode.value)
                console.SetConsoleMode(handle, raw)
            yield
    else:
        import termios
        import tty

        before = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSANOW)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> tuple[int, int]:
    size = os.get_terminal_size(1)
    return min(size.lines, 1000) or 24, min(size.columns, 1000) or 80


def _show(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


async def _pass_keys(terminals: "AsyncTerminals", session_id: str) -> None:
    """Send keystrokes, which wake the workspace. A thread reads them, as Windows cannot poll its console."""
    import asyncio

    loop = asyncio.get_running_loop()
    typed = asyncio.Queue[bytes]()

    def read() -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while keys := os.read(0, 1 << 16):
                loop.call_soon_threadsafe(typed.put_nowait, keys)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            await terminals.send(session_id, await typed.get())
        except KeyvmError as error:
            if error.reason not in ("terminal_closed", "terminal_input_full"):
                raise


async def _pass_size(terminals: "AsyncTerminals", session_id: str, size: tuple[int, int]) -> None:
    import asyncio

    while True:
        await asyncio.sleep(_SIZE_POLL_SECONDS)
        if size != (size := _size()):
            await terminals.resize(session_id, *size)


async def _run_terminal(terminals: "AsyncTerminals", command: str | None, user: str | None) -> int:
    import asyncio
    import signal

    rows, cols = size = _size()
    env = {"TERM": os.environ["TERM"]} if os.environ.get("TERM") in _KNOWN_TERMINALS else None
    session_id = (await terminals.open(command, rows=rows, cols=cols, env=env, user=user)).session_id
    following = asyncio.create_task(terminals.follow(session_id, _show))
    helpers = [
        asyncio.create_task(one)
        for one in (_pass_keys(terminals, session_id), _pass_size(terminals, session_id, size))
    ]
    if sys.platform != "win32":
        for number in (signal.SIGHUP, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, following.cancel)
    with _raw_mode():
        done, pending = await asyncio.wait([following, *helpers], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if following.cancelled():
        await terminals.close(session_id)
        return _OWN_FAILURE
    ended = (following if following in done else done.pop()).result()
    assert ended
    if ended.exit_code is None:
        raise KeyvmError("conflict", str(ended.error), reason=f"terminal_{ended.state}", hint="Open another.")
    return 128 + ended.term_signal if ended.term_signal else ended.exit_code


def shell(
    key: Key,
    command: Annotated[
        list[str] | None, typer.Argument(help="One text for bash, or after `--` a program and its arguments.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Log in as this user.")] = None,
) -> None:
    """Work in a workspace's terminal, as over ssh."""

    async def work(client: "AsyncClient") -> int:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            hint = "Use `keyvm ws exec` in scripts and pipes."
            raise KeyvmError(
                "validation_failed", "This is not a terminal.", reason="not_a_terminal", hint=hint
            )
        text = (command[0] if len(command) == 1 else shlex.join(command)) if command else None
        return await _run_terminal((await client.get(key)).terminals, text, user)

    run_async(work, _OWN_FAILURE)


def ps(key: Key, as_json: Json = False) -> None:
    """List a workspace's processes."""
    with connect(as_json) as client:
        processes = client.get(key).processes.list()
    if as_json:
        return print_json([process.model_dump() for process in processes])
    print(f"{'PID':>7} {'PPID':>7} S {'MIB':>6} COMMAND")
    for one in processes:
        print(
            printable(
                f"{one.pid:>7} {one.ppid:>7} {one.state} {one.rss_bytes >> 20:>6} {one.cmdline or one.comm}"
            )
        )
    return None


def kill(
    key: Key, pid: int, signal: Annotated[str, typer.Option(help="Its name or number.")] = "SIGTERM"
) -> None:
    """Send a signal to a process, and to the group that it leads."""
    with connect(as_json=False) as client:
        client.get(key).processes.signal(pid, signal)
