"""Tool tokens: signed, short-lived, and good for one workspace in one epoch."""

import asyncio
import base64
import json
import secrets
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.signing import TokenSigner
from keyvm.models.accounts import AgentSession, TokenRequest, ToolToken
from keyvm.models.templates import SignedUrl
from keyvm.store.database import Store
from keyvm.store.records import AgentSessionRecord, SigningKeyRecord, now

PREFIX = "kvt_"
SIGNED_PATH = "/v1/signed/"
_LIFETIME = timedelta(minutes=15)


class Grant(BaseModel):
    # The token ends with this key, which asked for it. A token without a key is refused.
    key_id: str = ""
    project_id: str
    workspace_id: str
    epoch: int
    tools: list[str]
    expires: float


def granted_tools(caller: Caller, request: TokenRequest) -> list[str]:
    allowed = caller.key.tool_permissions
    if beyond := set(request.tools or ()) - set(allowed):
        raise KeyvmError(
            "forbidden", f"This key lacks: {', '.join(sorted(beyond))}.", hint="Ask for fewer tools."
        )
    return [tool for tool in allowed if request.tools is None or tool in request.tools]


class Tokens:
    def __init__(self, store: Store, signing_key: SigningKeyRecord) -> None:
        self._store = store
        self._signing_key = signing_key
        self._creating_session = asyncio.Lock()

    @classmethod
    async def load(cls, store: Store) -> "Tokens":
        signing_key = await store.find_one(SigningKeyRecord)
        if not signing_key:
            signing_key = SigningKeyRecord(secret=secrets.token_hex(32))
            await store.save(signing_key)
        return cls(store, signing_key)

    def signer(self, purpose: str = "") -> TokenSigner:
        return TokenSigner(self._signing_key.secret, purpose)

    async def issue(
        self,
        caller: Caller,
        workspace_id: str,
        epoch: int,
        tools: list[str],
        label: str | None,
        endpoint: str,
    ) -> ToolToken:
        issued_at = now()
        grant = Grant(
            key_id=caller.key.key_id,
            project_id=caller.project_id,
            workspace_id=workspace_id,
            epoch=epoch,
            tools=tools,
            expires=(issued_at + _LIFETIME).timestamp(),
        )
        claims = base64.urlsafe_b64encode(grant.model_dump_json().encode())
        return ToolToken(
            token=PREFIX + self.signer().sign(claims).decode(),
            issued_at=issued_at,
            expires_at=issued_at + _LIFETIME,
            kid=self._signing_key.id,
            audience="keyvm",
            workspace_id=workspace_id,
            agent_session_id=await self._session_id(workspace_id, label or "default"),
            ownership_epoch=epoch,
            tools=tools,
            cell_endpoint=endpoint,
        )

    def verify(self, token: str) -> Grant:
        if claims := self.signer().read_claims(token.removeprefix(PREFIX)):
            return Grant.model_validate(claims)
        raise unauthenticated()

    def seal(self, purpose: str, claims: dict[str, Any], expires_at: datetime) -> str:
        text = json.dumps(claims | {"expires": expires_at.timestamp()})
        return self.signer(purpose).sign(base64.urlsafe_b64encode(text.encode())).decode()

    def sign_url(self, endpoint: str, purpose: str, claims: dict[str, Any]) -> SignedUrl:
        """Return a short-lived URL that lets its holder do this one thing with no other credential."""
        expires_at = now() + _LIFETIME
        return SignedUrl(
            url=f"{endpoint}{SIGNED_PATH}{purpose}/{self.seal(purpose, claims, expires_at)}",
            expires_at=expires_at,
        )

    def claims_of_url(self, purpose: str, token: str) -> dict[str, Any]:
        if claims := self.signer(purpose).read_claims(token):
            del claims["expires"]
            return claims
        raise KeyvmError("forbidden", "The URL is wrong or has expired.", hint="Ask for a new one.")

    async def _session_id(self, workspace_id: str, label: str) -> str:
        async with self._creating_session:
            session = await self._store.find_one(
                AgentSessionRecord, workspace_id=workspace_id, agent_label=label
            )
            if not session:
                session = AgentSessionRecord(workspace_id=workspace_id, agent_label=label)
                await self._store.save(session)
        return session.id

    async def sessions(self, workspace_id: str, before: str | None, limit: int) -> list[AgentSession]:
        found = await self._store.page(
            AgentSessionRecord, before=before, limit=limit, workspace_id=workspace_id
        )
        return [AgentSession.model_validate(record, from_attributes=True) for record in found]
