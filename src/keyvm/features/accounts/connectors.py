"""MCP clients that a person connects with OAuth. Each connection is a project key, and ends with that key."""

import hmac
import secrets
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from keyvm.features.accounts.credentials import digest, unauthenticated
from keyvm.features.accounts.directory import Directory
from keyvm.features.accounts.keys import Caller, Keys
from keyvm.features.accounts.tickets import Tickets
from keyvm.features.accounts.tokens import Tokens
from keyvm.models.teams import Consent, Grantable, KeyRequest
from keyvm.store.database import Store
from keyvm.store.records import ApiKeyRecord, now
from keyvm.store.team_records import OauthClientRecord

ACCESS_PREFIX = "kva_"
_REFRESH_PREFIX = "kvr_"
ACCESS_SECONDS = 3600
_MOST_UNUSED_CLIENTS = 1000


@dataclass(frozen=True)
class Asked:
    client_id: str
    client_name: str
    redirect_uri: str
    names_redirect_uri: bool
    state: str | None
    code_challenge: str
    issuer: str

    def answer(self, **fields: str) -> str:
        parts = urlsplit(self.redirect_uri)
        added = urlencode(
            fields | {"iss": self.issuer} | ({"state": self.state} if self.state is not None else {})
        )
        return parts._replace(query=f"{parts.query}&{added}".lstrip("&")).geturl()


class Approved(NamedTuple):
    asked: Asked
    person_id: str
    consent: Consent


class Pair(NamedTuple):
    access_token: str
    refresh_token: str


class Connectors:
    def __init__(self, store: Store, directory: Directory, keys: Keys, tokens: Tokens) -> None:
        self._store = store
        self._directory = directory
        self._keys = keys
        self._tokens = tokens
        self.requests = Tickets[Asked](minutes=30)
        self.codes = Tickets[Approved](minutes=5)

    def secret_of(self, client_id: str) -> str:
        """Derive the client's secret, so that the store need not hold it."""
        return self._tokens.signer("client").get_signature(client_id).decode()

    async def register(self, client_id: str, registration: dict[str, Any]) -> None:
        """Register a client. Anyone can, so the oldest that no person has approved are dropped."""
        if known := await self.client(client_id):
            await self._store.save(replace(known, registration=registration))
            return
        unused = await self._store.find(OauthClientRecord, is_used=False)
        oldest = sorted(unused, key=lambda one: one.created_at)[:-_MOST_UNUSED_CLIENTS]
        await self._store.save(OauthClientRecord(id=client_id, registration=registration), deleting=oldest)

    async def client(self, client_id: str) -> OauthClientRecord | None:
        return await self._store.find_one(OauthClientRecord, id=client_id)

    def approve(self, person_id: str, consent: Consent) -> str:
        """Approve the connection, and return the URL to send the browser to."""
        asked = self.requests.redeem(consent.token)
        return asked.answer(code=self.codes.issue(Approved(asked, person_id, consent)))

    async def connect(self, code: str) -> Pair:
        with self.codes.redeeming(code) as (asked, person_id, consent):
            granted = consent.model_dump(include=set(Grantable.model_fields))
            request = KeyRequest(name=f"{asked.client_name} (MCP connector)", **granted)
            async with self._directory.lock:
                if client := await self.client(asked.client_id):
                    await self._store.save(replace(client, is_used=True))
                made = await self._keys.create(consent.project_id, request, person_id, asked.client_id)
                return await self._issue(self._keys.living(made.api_key.key_id))

    async def renew(self, refresh_token: str) -> Pair:
        """Exchange a refresh token, which then stops working."""
        async with self._directory.lock:
            return await self._issue(self.refreshed_by(refresh_token))

    async def _issue(self, key: ApiKeyRecord | None) -> Pair:
        if not key:
            raise unauthenticated()
        refresh_token = f"{_REFRESH_PREFIX}{key.key_id}_{secrets.token_hex(24)}"
        await self._keys.save(replace(key, refresh_sha256=digest(refresh_token)))
        sealed = self._tokens.seal("mcp", {"key_id": key.key_id}, now() + timedelta(seconds=ACCESS_SECONDS))
        return Pair(ACCESS_PREFIX + sealed, refresh_token)

    def refreshed_by(self, token: str) -> ApiKeyRecord | None:
        key = self._keys.living(token.removeprefix(_REFRESH_PREFIX).partition("_")[0])
        return key if key and hmac.compare_digest(key.refresh_sha256 or "", digest(token)) else None

    def accessed_by(self, token: str) -> ApiKeyRecord | None:
        claims = self._tokens.signer("mcp").read_claims(token.removeprefix(ACCESS_PREFIX))
        return self._keys.living(claims["key_id"]) if claims else None

    def authenticate(self, token: str) -> Caller:
        key = self.accessed_by(token)
        return self._keys.caller(key.key_id if key else "")
