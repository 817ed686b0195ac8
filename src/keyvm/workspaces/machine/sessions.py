"""Remembering which machine each command was given to, so that none runs twice."""

import asyncio
import contextlib

from pydantic import BaseModel

from keyvm.errors import KeyvmError
from keyvm.models.commands import Session
from keyvm.runtimes.connection import AgentConnection
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.refusals import GUEST_FAULTS

REMEMBERED_COMMANDS = 2000
_ANSWER_SECONDS = 60
_LONGEST_ID = 256


class _Sessions(BaseModel):
    ids: list[str]


def lost_session(workspace: Workspace, session_id: str) -> Session | None:
    """The session, if the machine that knew it is gone. Sending it to the new one could run it twice."""
    if (
        workspace.generation_of_command.get(session_id, workspace.memory_generation)
        == workspace.memory_generation
    ):
        return None
    error = "The workspace's machine stopped. The command may have run in part; its output is lost."
    return Session(session_id=session_id, state="lost", error=error)


def note_start(workspace: Workspace, session_id: str) -> None:
    started = workspace.generation_of_command
    started.setdefault(session_id, workspace.memory_generation)
    if len(started) > REMEMBERED_COMMANDS:
        del started[next(iter(started))]


async def known_sessions(agent: AgentConnection) -> list[str]:
    async with asyncio.timeout(_ANSWER_SECONDS):
        ids = _Sessions.model_validate((await agent.call("exec.ids", {})).fields).ids
    return [one[:_LONGEST_ID] for one in ids[-REMEMBERED_COMMANDS:]]


async def recall(workspace: Workspace) -> None:
    """Learn what an earlier daemon started in a machine that runs on."""
    with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
        for session_id in await known_sessions(workspace.agent) if workspace.agent else ():
            note_start(workspace, session_id)
