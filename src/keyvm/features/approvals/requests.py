"""The queue of requests that need a person. It lives in the store, so any node can take an answer."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

from keyvm.common.errors import KeyvmError, no_such
from keyvm.common.logs import redact
from keyvm.features.accounts.audit import KEPT
from keyvm.features.accounts.credentials import require_room
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.features.approvals import verdicts
from keyvm.features.approvals.policies import Policies
from keyvm.features.approvals.views import approval_view, cents, decisions_for, item_view, rule_for
from keyvm.models.approvals import (
    DAY_SECONDS,
    Action,
    Answer,
    Answered,
    Approval,
    ApprovalAsk,
    NeedsYouItem,
    State,
)
from keyvm.models.logins import Credential
from keyvm.store import marks
from keyvm.store.consent_records import ActivityRecord, LoginRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.marks import Mark
from keyvm.store.records import WorkspaceRecord, now

_MOST_WAITING = 200
_OF_A_PROJECT = Rate(120, 60)
_POLL_SECONDS = 0.2
# The agent may be busy when the answer comes. A denial lasts too, so that it is not asked again at once.
_ANSWER_LASTS = {"allowed": timedelta(hours=1), "denied": timedelta(minutes=10)}
_REQUESTS_KEPT = timedelta(days=30)

DraftLogin = Callable[[RequestRecord, Credential], Awaitable[LoginRecord]]


@dataclass(frozen=True)
class Asker:
    organization_id: str
    project_id: str
    name: str

    @classmethod
    def of(cls, caller: Caller) -> "Asker":
        return cls(caller.key.organization_id, caller.project_id, caller.name)

    def draft(self, action: Action, summary: str, seconds: int = DAY_SECONDS, **more: Any) -> RequestRecord:
        return RequestRecord(
            organization_id=self.organization_id,
            project_id=self.project_id,
            requested_by=self.name,
            action=action,
            summary=redact(summary),
            expires_at=now() + timedelta(seconds=seconds),
            **more,
        )

    def draft_in(
        self, workspace: WorkspaceRecord, action: Action, subject: str, summary: str, **more: Any
    ) -> RequestRecord:
        where = {"workspace_id": workspace.id, "workspace_key": workspace.key}
        return self.draft(action, summary, DAY_SECONDS, subject=subject, **where, **more)


def not_waiting() -> KeyvmError:
    return KeyvmError(
        "not_found",
        "No such request is waiting. It may have been answered, or have expired.",
        reason="needs_you_not_found",
        hint="List what needs you.",
    )


def _as_sign_in(request: RequestRecord, login: LoginRecord) -> RequestRecord:
    return replace(request, action="sign_in", login_id=login.id, username=login.username)


def _unfit(request: RequestRecord) -> KeyvmError:
    choices = [*decisions_for(request), *(["a credential"] if request.action == "login" else [])]
    return KeyvmError(
        "validation_failed",
        "That is no answer to this request.",
        reason="decision_not_offered",
        hint=f"Answer with one of: {', '.join(choices)}.",
    )


class Requests:
    def __init__(self, store: Store, policies: Policies, throttle: Throttle) -> None:
        self._store = store
        self._policies = policies
        self._throttle = throttle
        self._tidied_on: date | None = None

    async def _submit(self, request: RequestRecord) -> RequestRecord:
        """Store the request, allowed at once if the policy covers it. The lock must be held."""
        self._throttle.admit("requests for approval", (("approvals", request.project_id), _OF_A_PROJECT))
        policy = await self._policies.record(request.organization_id)
        if verdicts.allows(policy, request):
            policy, request, event = verdicts.grant(policy, request)
            events = [event]
        else:
            waiting = await self.waiting(request.organization_id, request.project_id)
            require_room(len(waiting), _MOST_WAITING, "waiting requests in a project")
            events = verdicts.refusals(policy, request)
        if self._tidied_on != now().date():
            await self._store.forget(RequestRecord, now() - _REQUESTS_KEPT)
            await self._store.forget(ActivityRecord, now() - KEPT)
            self._tidied_on = now().date()
        await self._store.save(policy, request, *events)
        return request

    async def ask(self, asker: Asker, ask: ApprovalAsk, mark: Mark | None, seconds: float) -> Approval:
        amount = cents(ask.amount_usd or 0)
        draft = asker.draft(
            ask.kind, ask.summary, ask.ttl_seconds, amount_cents=amount, mark=marks.stored(mark)
        )
        async with self._policies.locked(asker.organization_id):
            request = await self._store.find_repeat(RequestRecord, mark) or await self._submit(draft)
        return approval_view(await self.settled(request, seconds))

    async def standing(self, draft: RequestRecord, *same: str) -> RequestRecord | None:
        """Return the workspace's latest request for the subject that waits or whose answer holds."""
        equal = {name: getattr(draft, name) for name in ("workspace_id", "subject", *same)}
        return next(reversed(await self._store.unexpired(RequestRecord, **equal)), None)

    async def ask_once(self, draft: RequestRecord, seconds: float) -> RequestRecord:
        """Submit the request unless an equal one exists, since an agent repeats its call."""
        async with self._policies.locked(draft.organization_id):
            request = await self.standing(draft, "action", "login_id", "username") or await self._submit(
                draft
            )
        return await self.settled(request, seconds)

    async def settled(self, request: RequestRecord, seconds: float) -> RequestRecord:
        give_up_at = time.monotonic() + seconds
        while request.state == "pending" and request.expires_at > now() and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_SECONDS)
            request = await self._store.find_one(RequestRecord, id=request.id) or request
        return request

    async def get(self, project_id: str, request_id: str, seconds: float) -> Approval:
        if not (request := await self._store.find_one(RequestRecord, id=request_id, project_id=project_id)):
            raise no_such("request")
        return approval_view(await self.settled(request, seconds))

    async def end_within(self, request: RequestRecord, time_left: timedelta) -> None:
        async with self._policies.locked(request.organization_id):
            stored = await self._store.find_one(RequestRecord, id=request.id)
            if stored and stored.expires_at > now() + time_left:
                await self._store.save(replace(stored, expires_at=now() + time_left))

    async def spend_on(self, permission: RequestRecord, login: LoginRecord) -> RequestRecord:
        """Store the new login, and turn the permission to create it into permission to use it."""
        async with self._policies.locked(permission.organization_id):
            if not await self._store.unexpired(RequestRecord, id=permission.id, login_id=None):
                message = "The leave to create an account has been used, or has ended."
                hint = "Call again."
                raise KeyvmError("conflict", message, reason="approval_used", hint=hint)
            permission = _as_sign_in(permission, login)
            await self._store.save(login, permission)
        return permission

    async def withdraw_requests_for(self, login: LoginRecord) -> None:
        """End the requests for a login that is now saved. Their agents go on to ask for its use."""
        # The login is stored, so the call has succeeded. A request that is left over expires by itself.
        with contextlib.suppress(KeyvmError):
            requests = await self._store.unexpired(
                RequestRecord, organization_id=login.organization_id, action="login", state="pending"
            )
            for request in requests:
                if (
                    request.subject in (login.site, *login.related_origins)
                    and login.project_id in (None, request.project_id)
                    and request.username in (None, login.username)
                ):
                    await self.end_within(request, timedelta())

    async def waiting(self, organization_id: str, project_id: str | None) -> list[NeedsYouItem]:
        """Return the requests that wait for an answer, oldest first."""
        only = {"project_id": project_id} if project_id else {}
        found = await self._store.unexpired(
            RequestRecord, organization_id=organization_id, state="pending", **only
        )
        return list(map(item_view, found))

    async def find_waiting(self, request_id: str, organization_ids: list[str]) -> RequestRecord:
        found = await self._store.unexpired(RequestRecord, id=request_id, state="pending")
        if not found or found[0].organization_id not in organization_ids:
            raise not_waiting()
        return found[0]

    async def answer(
        self, organization_id: str, request_id: str, actor: str, answer: Answer, draft_login: DraftLogin
    ) -> Answered:
        async with self._policies.editing(organization_id, actor) as edit:
            request = await self.find_waiting(request_id, [organization_id])
            reply = Answered(item=item_view(request))
            if answer.credential and request.action == "login":
                # Whoever saves a login for a request has allowed that request.
                edit.records.append(login := await draft_login(request, answer.credential))
                request = _as_sign_in(request, login)
            elif answer.decision not in decisions_for(request):
                raise _unfit(request)
            if answer.decision == "allow_always":
                project_id = None if answer.scope == "everywhere" else request.project_id
                reply.rule_id = edit.add_rule(rule_for(request), project_id).id
            state: State = "denied" if answer.decision == "deny" else "allowed"
            answered = replace(
                request,
                state=state,
                decision=answer.decision or "allow_once",
                text=answer.text,
                expires_at=now() + _ANSWER_LASTS[state],
            )
            edit.records.append(answered)
        return reply
