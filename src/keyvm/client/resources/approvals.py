"""Approval requests, and the logins that people have saved for agents."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import httpx

from keyvm.client import operations
from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, M, checked, once, parse
from keyvm.models.approvals import Answer, Answered, Approval, ApprovalAsk, Event, NeedsYouItem, Policy
from keyvm.models.base import Id, Page, Request
from keyvm.models.logins import EntryRequest, SiteLogin
from keyvm.models.teams import Link

_HOLD_SECONDS = 20


class _Named(Request):
    request_id: Id


async def wait_for_person(
    send: Callable[[Exchange], Awaitable[httpx.Response]],
    exchange: Exchange,
    reply: type[M],
    is_waiting: Callable[[M], bool],
    seconds: float,
    reserve: float = 0,
) -> M:
    """Repeat a held request until a person answers, `seconds` pass, or the deadline is `reserve` away."""
    give_up_at = time.monotonic() + min(seconds, operations.allowed_wait(None) - 1 - reserve)
    while True:
        hold = max(0, min(_HOLD_SECONDS, math.ceil(give_up_at - time.monotonic())))
        exchange.headers["Prefer"] = f"wait={hold}"
        answer = parse(reply, await send(exchange))
        if not is_waiting(answer) or time.monotonic() >= give_up_at:
            return answer


class AsyncApprovals:
    """An API key can ask and read. Answering a request or changing the policy needs a person's session."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def request(
        self,
        kind: str,
        summary: str,
        *,
        amount_usd: float | None = None,
        ttl_seconds: int | None = None,
        wait: float = 0,
    ) -> Approval:
        """Ask for approval, and wait `wait` seconds for a person. Go ahead only if the state is `allowed`."""
        body = checked(
            ApprovalAsk, kind=kind, summary=summary, amount_usd=amount_usd, ttl_seconds=ttl_seconds
        )
        exchange = Exchange("POST", "/v1/approval-requests", body=body, headers=once())
        approval = parse(Approval, await self._transport.send(exchange))
        return await self.get(approval.id, wait=wait) if wait and approval.state == "pending" else approval

    async def get(self, request_id: str, *, wait: float = 0) -> Approval:
        checked(_Named, request_id=request_id)
        exchange = Exchange("GET", f"/v1/approval-requests/{request_id}")
        return await wait_for_person(
            self._transport.send, exchange, Approval, lambda one: one.state == "pending", wait
        )

    async def waiting(self) -> Sequence[NeedsYouItem]:
        return (await self._transport.call(Page[NeedsYouItem], "GET", "/v1/needs-you")).data

    async def policy(self) -> Policy:
        return await self._transport.call(Policy, "GET", "/v1/approval-policy")

    async def activity(self, *, limit: int = 50, cursor: str | None = None) -> Page[Event]:
        """Return one page of what agents did without asking, newest first."""
        query: dict[str, Any] = {"limit": limit} | ({"cursor": cursor} if cursor else {})
        return await self._transport.call(Page[Event], "GET", "/v1/approval-policy/activity", query)

    async def answer(
        self,
        session_token: str,
        request_id: str,
        decision: str,
        *,
        scope: str | None = None,
        text: str | None = None,
    ) -> Answered:
        checked(_Named, request_id=request_id)
        body = checked(Answer, decision=decision, scope=scope, text=text)
        exchange = Exchange("POST", f"/v1/needs-you/{request_id}/answer", body=body, headers=once())
        return parse(Answered, await self._transport.send(exchange, session_token))

    async def set_policy(self, session_token: str, change: Mapping[str, object]) -> Policy:
        """Change the organization's policy. `change` has any of `default`, `projects`, `spend_limit_usd`."""
        body = {**change, "organization_id": (await self._transport.me()).api_key.organization_id}
        return parse(
            Policy,
            await self._transport.send(Exchange("PUT", "/v1/approval-policy", body=body), session_token),
        )


class AsyncLogins:
    """The saved logins. Their values cannot be read, but a workspace's `browser.fill` signs in with them."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self, site: str | None = None) -> Sequence[SiteLogin]:
        exchange = Exchange("GET", "/v1/site-logins", {"site": site} if site else None)
        return parse(Page[SiteLogin], await self._transport.send(exchange)).data

    async def entry_link(
        self, site: str, *, username: str | None = None, ttl_seconds: int | None = None
    ) -> Link:
        """Return a single-use link to the page where a member of the organization saves the login."""
        body = checked(EntryRequest, site=site, username=username, ttl_seconds=ttl_seconds)
        return await self._transport.call(Link, "POST", "/v1/site-logins/links", body=body)
