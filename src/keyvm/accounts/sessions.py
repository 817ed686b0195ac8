"""People's sessions. The store has only their hashes."""

import secrets
from datetime import timedelta

from keyvm.accounts.credentials import Streams, digest
from keyvm.errors import KeyvmError
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import SessionRecord

Session = SessionRecord
PREFIX = "sfu_"
_LIFETIME = timedelta(days=30)
_MOST_OF_A_PERSON = 100


def signed_out() -> KeyvmError:
    hint = "Sign in to the console, or with `keyvm auth login`."
    return KeyvmError(
        "unauthenticated", "This needs a person who is signed in.", reason="session_required", hint=hint
    )


class Sessions:
    def __init__(self, store: Store, streams: Streams) -> None:
        self._store = store
        self._streams = streams
        self._by_digest: dict[str, SessionRecord] = {}

    async def load(self) -> None:
        await self._store.forget(SessionRecord, now() - _LIFETIME)
        self._by_digest = {one.secret_sha256: one for one in await self._store.find(SessionRecord)}

    def follow(self, session: SessionRecord, is_gone: bool) -> None:
        if is_gone:
            self._by_digest.pop(session.secret_sha256, None)
            self._streams.cut(session.id)
        else:
            self._by_digest[session.secret_sha256] = session

    def of(self, person_id: str) -> list[SessionRecord]:
        """The oldest first."""
        return [
            one for one in self._by_digest.values() if one.person_id == person_id and one.expires_at > now()
        ]

    async def start(self, person_id: str) -> tuple[SessionRecord, str]:
        token = PREFIX + secrets.token_urlsafe(32)
        session = SessionRecord(
            person_id=person_id, secret_sha256=digest(token), expires_at=now() + _LIFETIME
        )
        await self._store.save(session)
        self._by_digest[session.secret_sha256] = session
        if oldest := self.of(person_id)[:-_MOST_OF_A_PERSON]:
            await self.end(*oldest)
        return session, token

    def authenticate(self, token: str) -> SessionRecord:
        session = self._by_digest.get(digest(token))
        if not session or session.expires_at <= now():
            raise signed_out()
        return session

    async def end(self, *sessions: SessionRecord) -> None:
        await self._store.delete(*sessions)
        for session in sessions:
            self._by_digest.pop(session.secret_sha256, None)
            self._streams.cut(session.id)

    def cut_streams(self, person_id: str) -> None:
        """Those that the person may still have can be opened again."""
        for session in self.of(person_id):
            self._streams.cut(session.id)
