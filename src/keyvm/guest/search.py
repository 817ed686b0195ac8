"""Searching files with the agent's own ripgrep."""

import asyncio
import base64
import contextlib
import json
import os
import signal
from collections import deque

from keyvm.guest import paths
from keyvm.guest.processes import Processes
from keyvm.guest.system import own_program
from keyvm.guest.users import User
from keyvm.protocol import methods
from keyvm.protocol.messages import Fields, RefusalError
from keyvm.protocol.paths import as_text
from keyvm.protocol.search import BUDGET_SECONDS, DEFAULT_EXCLUDES, MAX_RESULT_BYTES, PATTERN_HINT, clip

_ROOT = User("root", 0, 0, (), "/")
# A minified file is one long line, which ripgrep reports whole with every match in it.
_MAX_RECORD_BYTES = 32 << 20


def _command(request: methods.Search, target: str) -> list[str]:
    argv = own_program("rg")
    argv += ["--json", "--no-config", "--no-ignore", "--hidden", "--no-messages", "--sort=path", "--crlf"]
    argv += [f"--max-filesize={request['max_file_bytes']}", f"--context={request['context_lines']}"]
    argv += [] if request["regex"] else ["--fixed-strings"]
    argv += ["--ignore-case"] if request["case_insensitive"] else []
    for glob in request.get("include", []):
        argv += [f"--glob={glob}", f"--glob={glob.rstrip('/')}/**"]
    argv += [f"--glob=!{glob}" for glob in request.get("exclude", DEFAULT_EXCLUDES)]
    return [*argv, f"--regexp={request['pattern']}", "--", target]


def _bytes(value: Fields) -> bytes:
    return value["text"].encode() if "text" in value else base64.b64decode(value["bytes"])


class _Results:
    """This turns ripgrep's records into matches that each carry their own context."""

    def __init__(self, folder: str, request: methods.Search) -> None:
        self._folder = folder
        self._context = request["context_lines"]
        self._max_matches = request["max_matches"]
        self._recent: deque[str] = deque(maxlen=self._context)
        self._file_start = 0
        self._size = 0
        self.matches: list[Fields] = []
        self.stop_reason: str | None = None
        self.files_scanned = 0

    def add(self, kind: str, data: Fields) -> None:
        if kind == "begin":
            self.files_scanned += 1
            self._file_start = len(self.matches)
            self._recent.clear()
        elif kind == "end" and data["binary_offset"] is not None:
            del self.matches[self._file_start :]
        elif kind == "summary":
            self.files_scanned = max(self.files_scanned, data["stats"]["searches"])
        elif kind in ("match", "context"):
            self._add_line(kind, data)

    def _add_line(self, kind: str, data: Fields) -> None:
        line = _bytes(data["lines"])
        number = data["line_number"]
        for earlier in self.matches[max(self._file_start, len(self.matches) - self._context) :]:
            if number - earlier["line"] <= self._context:
                earlier["after"].append(clip(line))
        if kind == "match":
            self._add_match(data, line)
        self._recent.append(clip(line))

    def _add_match(self, data: Fields, line: bytes) -> None:
        start = data["submatches"][0]["start"] if data["submatches"] else 0
        name = as_text(_bytes(data["path"])).removeprefix("./")
        match = {
            "path": os.path.join(self._folder, name),
            "line": data["line_number"],
            "column": start + 1,
            "text": clip(line, start),
        }
        if self._context:
            match |= {"before": list(self._recent), "after": []}
        # A match with context counts twice, for the lines that will follow it.
        self._size += len(json.dumps(match)) * (2 if self._context else 1)
        if len(self.matches) == self._max_matches:
            self.stop_reason = "max_matches"
        elif self._size > MAX_RESULT_BYTES:
            self.stop_reason = "max_bytes"
        else:
            self.matches.append(match)


async def search(processes: Processes, path: str, request: methods.Search) -> Fields:
    if os.path.isdir(path):
        folder = path
        target = "."
    else:
        paths.require_regular(path, os.stat(path))
        folder = os.path.dirname(path)
        target = f"./{os.path.basename(path)}"
    results = _Results(as_text(folder), request)
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int] = loop.create_future()
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(open(os.memfd_create("errors"), "r+b", buffering=0))
        ours, theirs = os.pipe()
        pipe = stack.enter_context(open(ours, "rb", buffering=0))
        with open(theirs, "wb"), open(os.devnull, "rb") as nothing:
            stdio = (nothing.fileno(), theirs, errors.fileno())
            argv = _command(request, target)
            pid = processes.spawn(
                argv, env={}, cwd=folder, user=_ROOT, stdio=stdio, on_exit=exited.set_result
            )
        stack.callback(lambda: None if exited.done() else os.kill(pid, signal.SIGKILL))
        reader = asyncio.StreamReader(_MAX_RECORD_BYTES)
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        stack.callback(transport.close)
        await _collect(reader, results)
        if complaint := os.pread(errors.fileno(), 2000, 0).decode(errors="replace"):
            raise RefusalError(
                "validation_failed",
                "invalid_pattern",
                complaint.removeprefix("rg: ").partition("\n\n")[0].strip(),
                PATTERN_HINT,
            )
    return {
        "matches": results.matches,
        "truncated": results.stop_reason is not None,
        "stop_reason": results.stop_reason,
        "files_scanned": results.files_scanned,
    }


async def _collect(reader: asyncio.StreamReader, results: _Results) -> None:
    try:
        async with asyncio.timeout(BUDGET_SECONDS):
            while not results.stop_reason and (line := await reader.readline()):
                record = json.loads(line)
                results.add(record["type"], record["data"])
    except TimeoutError:
        results.stop_reason = "budget"
    except ValueError:
        results.stop_reason = "max_bytes"
