"""A sandbox's deadline, its pause and its tokens. Only a workspace that has a record here is ever ended."""

import asyncio
import base64
import contextlib
import hmac
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.service import Accounts
from keyvm.resources.secrets.vault import Vault
from keyvm.store.database import Store
from keyvm.store.records import SandboxRecord, now
from keyvm.workspaces.events import Deleted
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.lifecycle import Lifecycle

# `access` opens commands and files, and `traffic` only the ports.
TokenKind = Literal["access", "traffic"]
_PREFIX = "kvs_"
_NAME_LENGTH = 20
# Other nodes of a cluster set deadlines too, and nothing announces those.
_LOOK_SECONDS = 10
_LEAST_PAUSE_SECONDS = 0.05
_AGAIN_SECONDS = 1


def no_sandbox() -> KeyvmError:
    # E2B's SDKs look for the words "was not found".
    message = "The sandbox was not found, or is paused."
    return KeyvmError(
        "not_found", message, reason="sandbox_not_found", hint="Connect to it, or create another."
    )


def _after(start: datetime, seconds: int | None) -> datetime | None:
    return None if seconds is None else start + timedelta(seconds=seconds)


def paused(record: SandboxRecord, at: datetime | None = None) -> SandboxRecord:
    return replace(record, is_paused=True, ends_at=_after(at or now(), record.retention_seconds))


def running_for(record: SandboxRecord, seconds: int) -> SandboxRecord:
    started_at = now() if record.is_paused else record.started_at
    return replace(record, is_paused=False, started_at=started_at, ends_at=_after(now(), seconds))


def _as_of_now(record: SandboxRecord) -> SandboxRecord | None:
    """Return the record as it is once its deadline has had its effect, or None if that deletes it."""
    if not record.ends_at or record.ends_at > now():
        return record
    if record.is_paused or not record.pauses_at_timeout:
        return None
    return _as_of_now(paused(record, record.ends_at))


class Sandboxes:
    def __init__(
        self,
        store: Store,
        vault: Vault,
        accounts: Accounts,
        registry: Registry,
        lifecycle: Lifecycle,
        events: Events,
    ) -> None:
        self._store = store
        self._vault = vault
        self._keys = accounts.keys
        self._signer = accounts.tokens.signer("sandbox")
        self._registry = registry
        self._lifecycle = lifecycle
        self._has_near_deadline = asyncio.Event()
        events.subscribe(Deleted, lambda event: self._forget(event.workspace.id))

    def _forget(self, workspace_id: str) -> None:
        """A row that stays behind opens nothing, and goes at its deadline."""
        self._store.delete_all(SandboxRecord, workspace_id=workspace_id)

    def new_name(self, seed: str | None = None) -> str:
        """Return a name that nobody can guess. The same seed gives the same name."""
        unique = (
            bytes.fromhex(self._signer.get_signature(f"name {seed}").decode()) if seed else os.urandom(16)
        )
        return base64.b32encode(unique).decode().lower()[:_NAME_LENGTH]

    async def add(self, record: SandboxRecord, env: Mapping[str, str]) -> SandboxRecord:
        sealed = await self._vault.seal(json.dumps(env), record.name) if env else None
        return await self._save(replace(record, sealed_env=sealed))

    def env_of(self, record: SandboxRecord) -> dict[str, str]:
        return json.loads(self._vault.open(record.sealed_env, record.name)) if record.sealed_env else {}

    async def _save(self, record: SandboxRecord) -> SandboxRecord:
        await self._store.save(record)
        if record.ends_at and record.ends_at < now() + timedelta(seconds=_LOOK_SECONDS):
            self._has_near_deadline.set()
        return record

    async def find(self, **equal: object) -> SandboxRecord | None:
        record = await self._store.find_one(SandboxRecord, **equal)
        return record and _as_of_now(record)

    async def find_all(self, **equal: object) -> list[SandboxRecord]:
        return list(filter(None, map(_as_of_now, await self._store.find(SandboxRecord, **equal))))

    async def get(self, name: str, **equal: object) -> SandboxRecord:
        if record := await self.find(name=name, snapshot_of=None, **equal):
            return record
        raise no_sandbox()

    async def in_use(self, name: str) -> SandboxRecord:
        """Return a sandbox that may take a call. One that resumes on use gets its timeout afresh."""
        record = await self.get(name)
        if not record.is_paused:
            return record
        if not record.resumes_on_use:
            raise no_sandbox()
        return await self.change(name, lambda one: running_for(one, one.timeout_seconds))

    async def change(self, name: str, edit: Callable[[SandboxRecord], SandboxRecord]) -> SandboxRecord:
        async with self._store.locked(f"sandbox {name}"):
            return await self._save(edit(await self.get(name)))

    def token(self, kind: TokenKind, name: str, key_id: str) -> str:
        return f"{_PREFIX}{name}_{key_id}_{self._signer.get_signature(f'{kind} {name} {key_id}').decode()}"

    def verify(self, kind: TokenKind, token: str) -> tuple[str, str]:
        """Return the sandbox's name and the id of the key that got the token, with which it ends."""
        name, key_id, *_ = *token.removeprefix(_PREFIX).split("_"), ""
        if token.isascii() and self._keys.living(key_id):  # noqa: SIM102
            if hmac.compare_digest(token, self.token(kind, name, key_id)):
                return name, key_id
        raise unauthenticated()

    async def _end(self, name: str) -> None:
        """Queue the operation before the record changes, so that a crash between the two repeats it."""
        async with self._store.locked(f"sandbox {name}"):
            stored = await self._store.find_one(SandboxRecord, name=name)
            if not stored or (record := _as_of_now(stored)) == stored:
                return
            workspace = await self._registry.find(stored.workspace_id)
            if not workspace or workspace.record.desired_state == "deleted":
                await self._store.delete(stored)
            elif not record:
                await self._lifecycle.delete(workspace, None, "timeout")
                await self._store.delete(stored)
            else:
                if workspace.state != "failed":
                    await self._lifecycle.suspend(workspace)
                await self._store.save(record)

    async def keep_ending(self) -> None:
        while True:
            self._has_near_deadline.clear()
            pause: float = _LOOK_SECONDS
            for record in await self._store.sandboxes_that_end(now() + timedelta(seconds=_LOOK_SECONDS)):
                assert record.ends_at
                if (left := (record.ends_at - now()).total_seconds()) > 0:
                    pause = min(pause, left)
                    break
                # It may be another node's, or busy, and its new deadline may be near.
                pause = _AGAIN_SECONDS
                with contextlib.suppress(KeyvmError):
                    await self._end(record.name)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_near_deadline.wait(), max(pause, _LEAST_PAUSE_SECONDS))
