"""Remembering which commands a workspace's machine was given, so that none runs twice."""

import asyncio
import contextlib
from collections.abc import Iterable

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import Session
from keyvm.protocol import methods
from keyvm.runtimes.connection import AgentConnection
from keyvm.workspaces.refusals import GUEST_FAULTS

REMEMBERED_COMMANDS = 2000
_ANSWER_SECONDS = 60
_LONGEST_ID = 256


class _SessionIds(BaseModel):
    ids: list[str]


class Sessions:
    """A session is lost once the memory that knew it is gone. A new machine could run it a second time."""

    def __init__(self) -> None:
        self._is_lost: dict[str, bool] = {}

    def note(self, session_id: str, *, is_lost: bool = False) -> None:
        self._is_lost.setdefault(session_id, is_lost)
        if len(self._is_lost) > REMEMBERED_COMMANDS:
            del self._is_lost[next(iter(self._is_lost))]

    def ids(self, *, lost: bool) -> set[str]:
        return {session_id for session_id, is_lost in self._is_lost.items() if is_lost == lost}

    def if_lost(self, session_id: str) -> Session | None:
        if not self._is_lost.get(session_id):
            return None
        error = "The workspace's machine stopped. The command may have run in part; its output is lost."
        return Session(session_id=session_id, state="lost", error=error)

    def lose_all(self) -> None:
        self._is_lost = dict.fromkeys(self._is_lost, True)

    def revive(self, session_ids: Iterable[str]) -> None:
        for session_id in session_ids:
            self.note(session_id)
            self._is_lost[session_id] = False

    async def revive_known_to(self, agent: AgentConnection | None) -> None:
        """Ask the agent which sessions it has. Without an answer, the lost ones stay lost."""
        if agent:
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    ids = _SessionIds.model_validate((await agent.call(methods.EXEC_IDS({}))).fields).ids
                self.revive(one[:_LONGEST_ID] for one in ids[-REMEMBERED_COMMANDS:])
