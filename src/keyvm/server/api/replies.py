"""Answers that several routes give."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Protocol, TypeVar

from fastapi import Depends, Response

from keyvm.models.accounts import TokenRequest
from keyvm.models.workspaces import LifecycleReply
from keyvm.server.api.context import Control, Hold, IdempotencyKey, InProject
from keyvm.workspaces.refusals import RETRY_AFTER_SECONDS
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.views import operation_view

T = TypeVar("T")
ACCEPTED: dict[int | str, dict[str, object]] = {
    202: {"model": LifecycleReply, "description": "The operation goes on, or has failed"}
}


def page_of(
    items: list[T], limit: int, cursor_of: Callable[[T], str] = attrgetter("id")
) -> dict[str, object]:
    """Return a page. `items` must have more than `limit` entries if there is another page."""
    return {"data": items[:limit], "next_cursor": cursor_of(items[limit - 1]) if len(items) > limit else None}


class _Identified(Protocol):
    @property
    def id(self) -> str: ...


def page_after(items: Iterable[_Identified], cursor: str | None, limit: int) -> dict[str, object]:
    """Return a page of a list that is in memory, in the order of its ids."""
    rest = sorted((one for one in items if one.id > (cursor or "")), key=lambda one: one.id)
    return page_of(rest, limit)


async def reply_to(
    control: Control, response: Response, outcome: Outcome, hold: int, token: TokenRequest | None = None
) -> LifecycleReply:
    workspace = outcome.workspace
    operation = outcome.operation
    if outcome.created or not control.trail.target_id:
        control.trail.target(workspace.id, workspace.record.key)
    if operation and hold:
        await operation.wait_for_end(hold, or_queue=True)
    finished = operation is None or operation.record.state == "succeeded"
    reply = LifecycleReply(workspace=control.view(workspace), operation=operation_view(operation))
    reply.created = outcome.created
    # Another caller's suspend may have begun already; a start counts as ready only if it is running.
    ready = finished and (token is None or operation is None or workspace.state == "running")
    response.status_code = 200 if ready else 202
    if operation and operation.record.state == "capacity_pending":
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if ready and token and not control.caller.person_id:
        reply.tool_token = await control.token(workspace, token)
    control.note_told(outcome)
    return reply


@dataclass
class _Submitter:
    control: Control
    hold: int
    response: Response
    idempotency_key: str | None

    async def __call__(
        self, operation: Callable[[Attempt | None], Awaitable[Outcome]], token: TokenRequest | None = None
    ) -> LifecycleReply:
        """Submit the operation once for each Idempotency-Key, wait as `Prefer` asks, and return the reply."""
        outcome = await self.control.once(self.idempotency_key, operation)
        return await reply_to(self.control, self.response, outcome, self.hold, token)


async def _submitter(
    control: InProject, hold: Hold, response: Response, idempotency_key: IdempotencyKey = None
) -> _Submitter:
    return _Submitter(control, hold, response, idempotency_key)


Submit = Annotated[_Submitter, Depends(_submitter)]
