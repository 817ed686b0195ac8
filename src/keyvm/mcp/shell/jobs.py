"""Background jobs. They run and keep their output in the sandbox; this remembers how far each was read."""

import re
import secrets
from dataclasses import dataclass, field

import anyio

from keyvm.client import AsyncWorkspace, KeyvmError
from keyvm.mcp import text
from keyvm.models.commands import Excerpt, Session

_JOB_ID = re.compile(r"job-[0-9a-f]{8}")
_GRACE_SECONDS = 3


def new_job_id() -> str:
    """Return a new job id. It is also the session's id, so that a later server can find the job."""
    return f"job-{secrets.token_hex(4)}"


@dataclass
class JobOutput:
    """What a job has written since it was last read."""

    startup: bytes = b""
    output: Excerpt = field(default_factory=Excerpt)
    notices: list[str] = field(default_factory=list)


class Job:
    def __init__(self, workspace: AsyncWorkspace, session: Session, label: str) -> None:
        self.id = session.session_id
        self.label = label
        self.session = session
        self._workspace = workspace
        self._stdout_offset = self._stderr_offset = 0
        self._reading = anyio.Lock()
        self._notices: list[str] = []

    @property
    def has_unread_output(self) -> bool:
        return self.session.stdout_size > self._stdout_offset

    def _note(self, session: Session) -> None:
        """Update the session unless it has ended, so that its end stays known after its machine is gone."""
        if self.session.active:
            self.session = session

    def _note_loss(self, error: KeyvmError) -> None:
        if error.reason not in ("session_not_found", "workspace_deleted", "workspace_not_found"):
            raise error
        self._note(Session(session_id=self.id, state="lost"))

    async def refresh(self) -> None:
        if self.session.active:
            try:
                self._note(await self._workspace.commands.get(self.id))
            except KeyvmError as error:
                self._note_loss(error)

    async def wait_for_end(self, seconds: float) -> None:
        give_up_at = anyio.current_time() + seconds
        while self.session.active and (left := give_up_at - anyio.current_time()) > 0:
            try:
                reply = await self._workspace.commands.read(self.id, max_bytes=1, wait=left)
            except KeyvmError as error:
                self._note_loss(error)
            else:
                self._note(reply.session)
                self._notices += reply.notices

    async def stop(self) -> None:
        try:
            self._note(await self._workspace.commands.cancel(self.id, grace=_GRACE_SECONDS))
        except KeyvmError as error:
            self._note_loss(error)

    async def read(self) -> JobOutput:
        async with self._reading:
            try:
                return await self._read()
            except KeyvmError as error:
                self._note_loss(error)
                return JobOutput(notices=["The sandbox no longer has this job's output."])

    async def _read(self) -> JobOutput:
        commands = self._workspace.commands
        start = self._stdout_offset
        first = last = await commands.read(
            self.id, stdout_offset=start, stderr_offset=self._stderr_offset, max_bytes=text.BUDGET
        )
        head = first.stdout.data if first.stdout.offset == start else b""
        notices = self._notices + first.notices
        self._notices = []
        if first.stdout.offset + len(first.stdout.data) < first.session.stdout_size:
            last = await commands.read(self.id, max_bytes=text.BUDGET)
            notices = notices + last.notices
        tail = last.stdout.data[max(0, start + len(head) - last.stdout.offset) :]
        end = last.stdout.offset + len(last.stdout.data)
        omitted = max(0, end - start - len(head) - len(tail))
        if not omitted:
            tail = head + tail
            head = b""
        # The rest of a character may be still to come.
        whole = text.without_cut_end(tail) if last.session.active else tail
        self._stdout_offset = end - (len(tail) - len(whole))
        self._stderr_offset = first.stderr.offset + len(first.stderr.data)
        self._note(last.session)
        return JobOutput(first.stderr.data, Excerpt(head=head, omitted_bytes=omitted, tail=whole), notices)


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    def add(self, job: Job) -> Job:
        return self._jobs.setdefault(job.id, job)

    def oldest_first(self) -> list[Job]:
        return list(self._jobs.values())

    async def find(self, job_id: str, workspace: AsyncWorkspace) -> Job:
        """Return a job. Jobs outlive their server, so the sandbox is asked about unknown ids."""
        if known := self._jobs.get(job_id):
            return known
        if _JOB_ID.fullmatch(job_id):
            try:
                session = await workspace.commands.get(job_id)
                return self.add(Job(workspace, session, "(started in an earlier session)"))
            except KeyvmError as error:
                if error.reason != "session_not_found":
                    raise
        raise KeyvmError(
            "not_found",
            f"There is no job {job_id!r}.",
            reason="job_not_found",
            hint="Call shell_list for the ids of this session's jobs.",
        )
