"""One IPython kernel: its process, and Jupyter's messages to and from it."""

import asyncio
import contextlib
import json
import os
import shutil
import signal

from keyvm.guest.commands import Commands
from keyvm.guest.kernels.cell import Cell
from keyvm.guest.kernels.zmtp import Socket
from keyvm.guest.session import Session
from keyvm.protocol import methods
from keyvm.protocol.code import TABLE_TYPE
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.messages import Fields, RefusalError

_DELIMITER = b"<IDS|MSG>"
_PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
_START_SECONDS = 100
_LOOK_SECONDS = 0.02
# A kernel ignores an interrupt that comes before the code has begun, so there is a second one.
_INTERRUPT_SECONDS = (1.5, 3)
# A data frame also comes as rows and columns. pandas 3 names its classes' module differently.
_SET_VARIABLES = """
import os as _keyvm_os
_keyvm_set = {!r}
_keyvm_was = {{name: _keyvm_os.environ.get(name) for name in _keyvm_set}}
_keyvm_os.environ.update(_keyvm_set)
"""
# A variable that the cell has set itself keeps that value.
_RESTORE_VARIABLES = """
for _keyvm_name, _keyvm_value in _keyvm_was.items():
    if _keyvm_os.environ.get(_keyvm_name) == _keyvm_set[_keyvm_name]:
        del _keyvm_os.environ[_keyvm_name]
        if _keyvm_value is not None:
            _keyvm_os.environ[_keyvm_name] = _keyvm_value
"""
_START_UP = f"""
def _keyvm_table(frame):
    import json
    shown = frame.iloc[:100, :100].to_json(orient="split", date_format="iso", default_handler=str)
    return {{"{TABLE_TYPE}": dict(json.loads(shown), total_rows=len(frame))}}
_keyvm_formats = get_ipython().display_formatter.mimebundle_formatter
_keyvm_formats.for_type_by_name("pandas", "DataFrame", _keyvm_table)
_keyvm_formats.for_type_by_name("pandas.core.frame", "DataFrame", _keyvm_table)
del _keyvm_formats, _keyvm_table
"""
_LAUNCH = """mkdir -m 700 "$1" && printf %s "$2" >"$1/kernel.json" && exec python3 -m ipykernel_launcher \
    -f "$1/kernel.json" --HistoryManager.enabled=False"""
_STILL_BUSY = (
    "The code has not stopped for the interrupt, and later cells wait for it. Restart the context to end it, "
    "which loses its variables."
)


def _unavailable(session: Session) -> RefusalError:
    said = session.outputs["stderr"].read_end(500)[1].decode(errors="replace").strip()
    hint = (
        "Install it with `python3 -m pip install ipykernel`, or on Debian and Ubuntu with "
        "`sudo apt-get install python3-ipykernel`."
    )
    if "No module named ipykernel_launcher" in said or session.describe().get("exit_code") == 127:
        problem = "the workspace lacks ipykernel"
    else:
        problem = said or session.describe().get("error") or "it did not answer"
        hint = "Check that `python3 -m ipykernel_launcher` runs in the workspace."
    return RefusalError("conflict", "kernel_unavailable", f"The kernel cannot start: {problem}.", hint)


class Kernel:
    def __init__(self, session: Session, folder: str) -> None:
        self.session = session
        self._folder = folder
        self._sockets: list[Socket] = []
        self._reading: list[asyncio.Task[None]] = []
        self._is_subscribed = asyncio.Event()
        self._is_idle = asyncio.Event()
        self._current: tuple[str, Cell] | None = None

    @classmethod
    async def start(cls, commands: Commands, context: str, fields: methods.CellContext) -> "Kernel":
        folder = f"/dev/shm/keyvm-kernel-{os.urandom(8).hex()}"
        # The folder keeps others from the sockets, so messages need no signature.
        address = json.dumps({"transport": "ipc", "ip": f"{folder}/socket", "key": "", **_PORTS})
        command: methods.Command = {
            "session_id": f"helper-kernel-{context}",
            "argv": ["bash", "-lc", _LAUNCH, "bash", folder, address],
            "env": fields.get("env", {}),
        }
        if "cwd" in fields:
            command["cwd"] = fields["cwd"]
        kernel = cls(await commands.start_service(command), folder)
        with contextlib.suppress(TimeoutError, OSError, EOFError):
            async with asyncio.timeout(_START_SECONDS):
                await until_first_ends(kernel._connect(), kernel.session.ended.wait())
        if not kernel._is_subscribed.is_set():
            await kernel.close()
            raise _unavailable(kernel.session)
        return kernel

    async def _dial(self, port: str, kind: bytes) -> Socket:
        while True:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                self._sockets.append(await Socket.connect(f"{self._folder}/socket-{_PORTS[port]}", kind))
                self._reading.append(asyncio.create_task(self._read(self._sockets[-1], kind == b"SUB")))
                return self._sockets[-1]
            await asyncio.sleep(_LOOK_SECONDS)

    async def _connect(self) -> None:
        await self._dial("shell_port", b"DEALER")
        (await self._dial("iopub_port", b"SUB")).send(b"\x01")
        # What the kernel says before the subscription holds is lost, so it is asked until it is heard.
        while not self._is_subscribed.is_set():
            self._execute(_START_UP, is_silent=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_subscribed.wait(), 0.5)

    def _execute(self, code: str, *, is_silent: bool = False) -> str:
        number = os.urandom(16).hex()
        header = {"msg_id": number, "msg_type": "execute_request", "session": "keyvm", "version": "5.3"}
        content = {"code": code, "silent": is_silent, "allow_stdin": False, "stop_on_error": False}
        parts: tuple[object, ...] = (
            header | {"username": "keyvm", "date": "2000-01-01T00:00:00Z"},
            {},
            {},
            content,
        )
        self._sockets[0].send(_DELIMITER, b"", *(json.dumps(part).encode() for part in parts))
        return number

    async def _read(self, socket: Socket, is_output: bool) -> None:
        with contextlib.suppress(OSError, EOFError):
            while frames := await socket.receive():
                # The user's code can send anything through its kernel.
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    if is_output:
                        at = frames.index(_DELIMITER) + 2
                        header, parent, content = (json.loads(frames[at + n] or "null") for n in (0, 1, 3))
                        self._take(header["msg_type"], parent.get("msg_id"), content)
        # A kernel that has closed its sockets can run nothing more.
        await asyncio.sleep(1)
        self.session.stop("canceled", 0)

    def _take(self, kind: str, parent: str | None, content: Fields | None) -> None:
        if parent:
            self._is_subscribed.set()
        if not self._current:
            return
        number, cell = self._current
        # A thread that an earlier cell has started may print too.
        if parent == number or kind == "stream":
            cell.take(kind, content)
        if parent == number and kind == "status" and content and content["execution_state"] == "idle":
            self._is_idle.set()

    async def run(self, cell: Cell, code: str, env: dict[str, str]) -> None:
        """Run the cell, and return once the kernel is free again or has died."""
        self._is_idle.clear()
        if env:
            self._execute(_SET_VARIABLES.format(env), is_silent=True)
        self._current = self._execute(code), cell
        if env:
            self._execute(_RESTORE_VARIABLES, is_silent=True)
        await until_first_ends(
            self._is_idle.wait(), self.session.ended.wait(), self._interrupt_when_asked(cell)
        )
        self._current = None
        if self._is_idle.is_set():
            cell.end((cell.stopped_as or "failed") if "exception" in cell.fields else "succeeded")

    async def _interrupt_when_asked(self, cell: Cell) -> None:
        await cell.stop_asked.wait()
        for seconds in _INTERRUPT_SECONDS:
            self.session.send_signal(signal.SIGINT)
            await asyncio.sleep(seconds)
        cell.end(cell.stopped_as or "interrupted", _STILL_BUSY)
        await asyncio.Future()

    def explain_death(self) -> str:
        ended = self.session.describe()
        if ended.get("out_of_memory"):
            return "ran out of memory"
        if number := ended.get("term_signal"):
            return f"was killed by signal {number} ({signal.strsignal(number)})"
        return f"exited with code {ended.get('exit_code')}"

    async def close(self) -> None:
        self.session.stop("canceled", 0)
        await self.session.ended.wait()
        for task in self._reading:
            task.cancel()
        for socket in self._sockets:
            socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)
