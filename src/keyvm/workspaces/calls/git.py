"""Git, run as commands. What a user gives is always one argument, where git cannot take it for an option."""

import hashlib
import re
import uuid

from keyvm.models.commands import MAX_READ_BYTES, Excerpt, RunReply, RunRequest
from keyvm.models.git import CloneRequest, CommitRequest, GitEntry, GitResult, GitStatus
from keyvm.protocol.paths import as_text, from_text
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.controller import WorkspaceController

_TIMEOUT_MS = 120_000
_TEXT_BYTES = 16_384
_TIMED_OUT = 124
_NOT_RUN = 127
_COMMIT = """set -e; cd -- "$1"; shift
if [ -n "$KEYVM_ALL$*" ]; then git --literal-pathspecs add --all -- "$@"; fi
unset KEYVM_ALL
git config user.name >/dev/null || export GIT_{AUTHOR,COMMITTER}_NAME="${GIT_AUTHOR_NAME:-keyvm}"
git config user.email >/dev/null || export GIT_{AUTHOR,COMMITTER}_EMAIL="${GIT_AUTHOR_EMAIL:-keyvm@localhost}"
git --literal-pathspecs commit --file=- -- "$@"
git rev-parse HEAD"""
# Each kind of line of `git status --porcelain=v2` has its path after this many fields.
_FIELDS_BEFORE_PATH = {"1": 8, "2": 9, "u": 10, "?": 1}


def _text(excerpt: Excerpt) -> str:
    return (excerpt.head + b"\n...\n" * bool(excerpt.omitted_bytes) + excerpt.tail).decode(errors="replace")


def _result(reply: RunReply) -> GitResult:
    session = reply.session
    remarks = [_text(reply.stderr).rstrip("\n"), session.error, *reply.notices]
    if session.timed_out:
        remarks.append("git reached its time limit and was stopped.")
    exit_code = _NOT_RUN if session.exit_code is None else session.exit_code
    return GitResult(
        session_id=session.session_id,
        exit_code=_TIMED_OUT if session.timed_out else exit_code,
        stdout=_text(reply.stdout),
        stderr="\n".join(filter(None, remarks)),
        truncated=bool(reply.stdout.omitted_bytes or reply.stderr.omitted_bytes),
    )


def _place(path: str) -> str:
    """Return a path for a command, which starts in the user's home unless an image says otherwise."""
    return path if path.startswith("/") else "./" + path.removeprefix("~").lstrip("/")


def parse_status(output: bytes) -> GitStatus:
    """Parse git's status. Whatever follows the last NUL was cut off, and is ignored."""
    status = GitStatus(exit_code=0)
    lines = map(as_text, output.split(b"\0")[:-1])
    for line in lines:
        if header := re.fullmatch(r"# branch\.(head|upstream) (.*)", line):
            setattr(status, "branch" if header[1] == "head" else "upstream", header[2])
        elif counts := re.fullmatch(r"# branch\.ab \+(\d{1,9}) -(\d{1,9})", line):
            status.ahead = int(counts[1])
            status.behind = int(counts[2])
        elif before := _FIELDS_BEFORE_PATH.get(line[:1]):
            xy = "??" if line[0] == "?" else line[2:4].replace(".", " ")
            origin = next(lines, None) if line[0] == "2" else None
            status.entries.append(GitEntry(xy=xy, path=line.split(" ", before)[-1], orig_path=origin))
    status.branch = None if status.branch == "(detached)" else status.branch
    status.clean = not status.entries
    return status


class Git:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    async def _run(
        self, workspace: WorkspaceController, argv: list[str], key: str | None, **fields: object
    ) -> RunReply:
        """Run git. With the same key and request, find the command that ran or runs instead."""
        identity = hashlib.sha256(repr((key or uuid.uuid4(), argv, fields.get("stdin"))).encode()).hexdigest()
        defaults = {"timeout_ms": _TIMEOUT_MS, "max_output_bytes": _TEXT_BYTES, "resource_hint": "light"}
        request = RunRequest.model_validate(
            {"session_id": f"git-{identity[:32]}", "argv": argv} | defaults | fields
        )
        # The model takes only valid Unicode, which a file's name need not be.
        request.argv = list(map(from_text, argv))
        notices: list[str] = []
        while (reply := await self._commands.run(workspace, request, None)).session.active:
            notices += reply.notices
        return reply.model_copy(update={"notices": notices + reply.notices})

    async def clone(
        self, workspace: WorkspaceController, request: CloneRequest, key: str | None
    ) -> GitResult:
        argv = ["git"]
        if workers := request.parallelism:
            argv += ["-c", f"pack.threads={workers}", "-c", f"checkout.workers={workers}"]
        options = request.model_dump(include={"branch", "depth", "filter"}, exclude_none=True)
        argv += ["clone", *(f"--{name}={value}" for name, value in options.items())]
        argv += ["--", request.url, _place(request.path)]
        return _result(await self._run(workspace, argv, key, timeout_ms=request.timeout_ms))

    async def status(self, workspace: WorkspaceController, path: str) -> GitStatus:
        options = ["--porcelain=v2", "--branch", "-z"]
        argv = ["git", "-C", _place(path), "--no-optional-locks", "status", *options]
        reply = await self._run(workspace, argv, None, max_output_bytes=MAX_READ_BYTES)
        if (result := _result(reply)).exit_code:
            return GitStatus(exit_code=result.exit_code, stderr=result.stderr)
        return parse_status(reply.stdout.head).model_copy(
            update={"truncated": bool(reply.stdout.omitted_bytes)}
        )

    async def commit(
        self, workspace: WorkspaceController, request: CommitRequest, key: str | None
    ) -> GitResult:
        author = {"GIT_AUTHOR_NAME": request.author_name, "GIT_AUTHOR_EMAIL": request.author_email}
        env = {name: value for name, value in author.items() if value} | {"KEYVM_ALL": "1" * request.all}
        argv = ["bash", "-c", _COMMIT, "git", _place(request.path), *(request.paths or ())]
        result = _result(await self._run(workspace, argv, key, env=env, stdin=request.message.encode()))
        if not result.exit_code:
            result.stdout, _, result.commit = result.stdout.rstrip("\n").rpartition("\n")
        return result
