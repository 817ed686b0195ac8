"""API keys. The store has only their hashes."""

import asyncio
import base64
import contextlib
import hmac
import os
import re
import secrets
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.credentials import Streams, digest, require_room, unauthenticated
from keyvm.features.accounts.directory import WORKERS, Directory, Membership, as_ceiling, require_role
from keyvm.models.accounts import PERMISSIONS, ApiKeyInfo
from keyvm.models.teams import ApiKey, KeyRequest, NewKey
from keyvm.runtimes.host.files import write_atomically
from keyvm.store.database import Store
from keyvm.store.records import ApiKeyRecord, KeyUseRecord, now

_KEY = re.compile(r"sfk_([a-z2-7]{16})_([A-Za-z0-9]+)")
_MOST_IN_A_PROJECT = 1000
_STORE_USES_SECONDS = 60
_LONGEST_LIFE = timedelta(days=3660)


@dataclass(frozen=True)
class Caller:
    """The key or person that acts in a project. For a person, the session's id is the key's id."""

    key: ApiKeyInfo
    name: str
    # The operator runs the daemon, and may do things that reach beyond a project.
    is_operator: bool
    person_id: str | None = None
    # This is `key.egress_ceiling` as it is stored.
    egress_ceiling: dict[str, Any] | None = None

    @property
    def project_id(self) -> str:
        return self.key.project_id

    @property
    def actor_id(self) -> str:
        return self.person_id or self.key.id

    @property
    def issuer(self) -> str:
        """Return the name of the key or membership whose end also ends this caller's links."""
        return issuer_of(self.key.organization_id, self.person_id) if self.person_id else self.key.key_id


def issuer_of(organization_id: str, person_id: str) -> str:
    return f"{organization_id}/{person_id}"


def key_view(record: ApiKeyRecord) -> ApiKey:
    derived = {
        "is_connector": bool(record.oauth_client_id),
        "host_folders": record.host_folders or record.is_operator,
    }
    return ApiKey.model_validate(vars(record) | derived)


def _draft(project_id: str, request: KeyRequest) -> tuple[ApiKeyRecord, str]:
    key_id = base64.b32encode(os.urandom(10)).decode().lower()
    secret = secrets.token_hex(24)
    record = ApiKeyRecord(
        project_id=project_id,
        name=request.name,
        key_id=key_id,
        secret_sha256=digest(secret),
        tool_permissions=[one for one in PERMISSIONS if one in request.tool_permissions],
        is_operator=False,
        egress_ceiling=as_ceiling(request.egress_ceiling),
        secrets=None if request.secrets is None else sorted({*request.secrets}),
        host_folders=request.host_folders,
        expires_at=request.expires_at and request.expires_at.astimezone(UTC),
    )
    return record, f"sfk_{key_id}_{secret}"


class Keys:
    def __init__(self, store: Store, directory: Directory, streams: Streams, internal_secret: bytes) -> None:
        self._store = store
        self._directory = directory
        self._streams = streams
        self._unrevoked: dict[str, tuple[ApiKeyRecord, Caller]] = {}
        self._internal_secret = internal_secret
        self._unstored_uses: dict[str, datetime] = {}

    async def has_ever_issued(self, project_id: str) -> bool:
        """Tell whether the project has had any key besides the operator's."""
        return bool(await self._store.find_one(ApiKeyRecord, project_id=project_id, is_operator=False))

    async def load(self, operators_file: Path | None) -> None:
        """Load the keys. Make a new operator's key if its file is missing or holds no valid key."""
        for record in await self._store.find(ApiKeyRecord, revoked_at=None):
            self._keep(record)
        if not operators_file or (operators_file.exists() and self._find(operators_file.read_text().strip())):
            return
        request = KeyRequest(name="operator", tool_permissions=list(PERMISSIONS))
        record, secret = _draft(self._directory.operators_project.id, request)
        replaced = await self._store.find_one(ApiKeyRecord, is_operator=True)
        record = replace(record, id=(replaced or record).id, is_operator=True)
        await self._store.save(record)
        if replaced:
            del self._unrevoked[replaced.key_id]
        self._keep(record)
        await asyncio.to_thread(write_atomically, operators_file, f"{secret}\n")

    def _keep(self, record: ApiKeyRecord) -> None:
        organization_id = self._directory.projects[record.project_id].organization_id
        info = ApiKeyInfo.model_validate(vars(key_view(record)) | {"organization_id": organization_id})
        caller = Caller(info, record.name, record.is_operator, egress_ceiling=record.egress_ceiling)
        self._unrevoked[record.key_id] = record, caller

    def follow(self, record: ApiKeyRecord) -> None:
        if record.revoked_at:
            self._unrevoked.pop(record.key_id, None)
            self._streams.cut(record.key_id)
        else:
            self._keep(record)

    def is_revoked(self, key_id: str) -> bool:
        return key_id not in self._unrevoked

    def living(self, key_id: str) -> ApiKeyRecord | None:
        record = self._unrevoked[key_id][0] if key_id in self._unrevoked else None
        return record if record and not (record.expires_at and record.expires_at <= now()) else None

    def caller(self, key_id: str) -> Caller:
        if not (record := self.living(key_id)):
            raise unauthenticated()
        self._unstored_uses[record.id] = now()
        return self._unrevoked[key_id][1]

    async def store_uses(self) -> None:
        """Store when keys were last used. If the store fails, a key's next use makes up for it."""
        uses, self._unstored_uses = self._unstored_uses, {}
        if uses:
            with contextlib.suppress(KeyvmError):
                await self._store.save_tallies([KeyUseRecord(id=one, used_at=at) for one, at in uses.items()])

    async def keep_storing_uses(self) -> None:
        while True:
            await asyncio.sleep(_STORE_USES_SECONDS)
            await self.store_uses()

    def living_in(self, project_id: str) -> list[ApiKeyRecord]:
        return [record for record, _ in self._unrevoked.values() if record.project_id == project_id]

    def authenticate(self, key: str) -> Caller:
        return self.caller(self._find(key) or "")

    def _find(self, key: str) -> str | None:
        parts = _KEY.fullmatch(key)
        if not parts or not (record := self.living(parts[1])):
            return None
        is_right = hmac.compare_digest(record.secret_sha256, digest(parts[2]))
        return parts[1] if is_right or hmac.compare_digest(key, self.internal_key(parts[1])) else None

    def internal_key(self, key_id: str) -> str:
        """Derive a second secret for the key, with which the hosted MCP server calls /v1.

        On a single host, it is valid until the daemon exits.
        """
        return f"sfk_{key_id}_{hmac.digest(self._internal_secret, key_id.encode(), 'sha256').hex()}"

    async def create(
        self, project_id: str, request: KeyRequest, person_id: str, oauth_client_id: str | None = None
    ) -> NewKey:
        """Create a key. Hold the directory's lock, so that a person being removed gets none."""
        require_role(self._directory.member_of_project(project_id, person_id), WORKERS)
        if request.expires_at and not now() < request.expires_at < now() + _LONGEST_LIFE:
            hint = "Give a time in the next ten years, or none."
            raise KeyvmError(
                "validation_failed", "expires_at is out of range.", hint=hint, details={"field": "expires_at"}
            )
        require_room(len(self.living_in(project_id)), _MOST_IN_A_PROJECT, "keys in a project")
        record, secret = _draft(project_id, request)
        record = replace(record, created_by=person_id, oauth_client_id=oauth_client_id)
        await self._store.save(record)
        self._keep(record)
        return NewKey(api_key=key_view(record), secret=secret)

    async def page(self, project_id: str, before: str | None, limit: int) -> list[ApiKey]:
        found = await self._store.page(ApiKeyRecord, before=before, limit=limit, project_id=project_id)
        views = list(map(key_view, found))
        for view in views:
            stored = await self._store.find_one(KeyUseRecord, id=view.id)
            view.last_used_at = self._unstored_uses.get(view.id) or (stored.used_at if stored else None)
        return views

    async def get(self, project_id: str, api_key_id: str) -> ApiKeyRecord:
        if record := await self._store.find_one(ApiKeyRecord, id=api_key_id, project_id=project_id):
            return record
        raise no_such("key")

    async def revoke(self, record: ApiKeyRecord) -> None:
        """Revoke the key, which also ends its tool tokens and its open streams."""
        if record.is_operator:
            hint = "Delete api-key in KEYVM_HOME and restart the daemon, which replaces it."
            raise KeyvmError(
                "conflict", "The operator's key cannot be revoked.", reason="operator_key", hint=hint
            )
        async with self._directory.lock:
            record = await self.get(record.project_id, record.id)
            await self.save(replace(record, revoked_at=record.revoked_at or now()))

    async def save(self, record: ApiKeyRecord) -> None:
        """Store a changed key, and then use it. The directory's lock must be held."""
        await self._store.save(record)
        self.follow(record)

    def made_by(self, member: Membership) -> list[ApiKeyRecord]:
        """Return the member's keys in their organization that are not revoked."""
        return [
            record
            for record, caller in self._unrevoked.values()
            if record.created_by == member.person_id and caller.key.organization_id == member.organization_id
        ]
