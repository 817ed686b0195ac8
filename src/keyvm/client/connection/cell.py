"""Sends calls to one workspace's *cell*, which is the API's name for the routes that work inside a workspace.

This is the only place where a client renews a tool token, resumes a workspace on demand, or waits for a
workspace that is busy or short of memory.
"""

import time
from dataclasses import replace

import anyio
import httpx

from keyvm.client import operations
from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, RefusedError, Sender, parse
from keyvm.client.tracing import Wait, begin_wait, is_out_of_patience
from keyvm.common.errors import KeyvmError
from keyvm.models.accounts import ToolToken
from keyvm.models.workspaces import LifecycleReply

_TOKEN_MARGIN_SECONDS = 60
_MAX_WAKES = 5
_MAX_NEW_TOKENS = 5
_BUSY_SECONDS = 0.25
# One attempt takes a pause, plus the time for which the daemon holds a call while it frees memory.
_ROOM_ATTEMPT_SECONDS = 5


def is_not_running(error: KeyvmError) -> bool:
    return "workspace_not_running" in (error.code, error.reason)


async def _wait_for_room(waiting: Wait, refusal: RefusedError, seconds_left: float) -> None:
    waiting.enter(f"capacity_pending(position {refusal.details.get('queue_position')})")
    if seconds_left < _ROOM_ATTEMPT_SECONDS:
        waiting.finish("timed_out")
        raise KeyvmError("timeout", refusal.message, retryable=True, details=refusal.details)
    await anyio.sleep(refusal.retry_after or _BUSY_SECONDS)


async def _wait_for_installation(waiting: Wait, refusal: RefusedError) -> None:
    """An installation is no wake, so only the caller's own deadline ends the wait for it."""
    waiting.enter(f"running({refusal.details.get('progress')})")
    if is_out_of_patience() or operations.seconds_left() < _ROOM_ATTEMPT_SECONDS:
        waiting.finish("timed_out")
        raise KeyvmError("timeout", refusal.message, reason="in_progress", hint=refusal.hint, retryable=True)
    await anyio.sleep(_BUSY_SECONDS)


class Cell(Sender):
    def __init__(self, transport: Transport, workspace_id: str) -> None:
        self.path = f"/v1/workspaces/{workspace_id}"
        self._transport = transport
        self._attribution = {"agent_label": transport.config.agent_label}
        self._token: str | None = None
        self._token_good_until = 0.0

    def keep_token(self, token: ToolToken | None) -> None:
        if token:
            # Use the token's lifetime rather than its expiry, since the daemon's clock may differ from ours.
            lifetime = (token.expires_at - token.issued_at).total_seconds()
            self._token = token.token
            self._token_good_until = time.time() + lifetime - _TOKEN_MARGIN_SECONDS

    async def resume(
        self, action: str, *, wait: bool, timeout: float | None
    ) -> tuple[LifecycleReply, Wait] | None:
        """Resume the workspace, or join the start under way. Return None if it is already running."""
        exchange = Exchange("POST", f"{self.path}/resume", body=self._attribution)
        try:
            reply, progress = await operations.perform(
                self._transport, action, exchange, wait=wait, timeout=timeout
            )
        except RefusedError as error:
            if error.reason == "already_running":
                return None
            raise
        self._token = None
        self.keep_token(reply.tool_token)
        return reply, progress

    async def send(self, exchange: Exchange, *, wake: bool = True) -> httpx.Response:
        """Send a call, with a path relative to the workspace. A refused call did nothing and is resent."""
        config = self._transport.config
        exchange = replace(exchange, path=self.path + exchange.path)
        wakes_left = _MAX_WAKES if wake and config.wake else 0
        tokens_left = _MAX_NEW_TOKENS
        give_up_at: float | None = None
        waiting: Wait | None = None
        while True:
            token = await self._current_token()
            try:
                response = await self._transport.send(exchange, token)
                if waiting:
                    waiting.finish("succeeded")
                return response
            except RefusedError as error:
                give_up_at = give_up_at or time.monotonic() + config.wake_timeout
                left = operations.allowed_wait(give_up_at - time.monotonic())
                # A token from before computer use was switched on lacks that tool.
                is_outdated = error.details.get("tool") == "computer" and not error.reason
                if (is_outdated or error.code in ("unauthenticated", "stale_epoch")) and tokens_left:
                    tokens_left -= 1
                    self._token = None if self._token == token else self._token
                elif is_not_running(error) and wakes_left:
                    wakes_left -= 1
                    await self._wake(exchange, left)
                elif error.reason == "installing":
                    waiting = waiting or begin_wait("install", "request")
                    await _wait_for_installation(waiting, error)
                elif error.code == "workspace_busy" and left > (delay := error.retry_after or _BUSY_SECONDS):
                    await anyio.sleep(delay)
                elif error.reason == "host_capacity":
                    waiting = waiting or begin_wait("admission", "request")
                    await _wait_for_room(waiting, error, left)
                else:
                    raise

    async def _wake(self, waiting: Exchange, timeout: float) -> None:
        resumed = await self.resume("wake", wait=True, timeout=timeout)
        # The record that keeps a repeated request from running twice was in the memory that is gone.
        if resumed and resumed[1].lost_state and waiting.may_have_arrived and waiting.method != "GET":
            raise KeyvmError(
                "conflict",
                "The workspace lost its memory during this call, which may or may not have had its effect.",
                reason="outcome_unknown",
                hint="Look at the workspace's files before you repeat it.",
            )

    async def _current_token(self) -> str:
        if self._token and time.time() < self._token_good_until:
            return self._token
        exchange = Exchange("POST", f"{self.path}/tool-tokens", body=self._attribution)
        token = parse(ToolToken, await self._transport.send(exchange))
        self.keep_token(token)
        return token.token
