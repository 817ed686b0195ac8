"""People's sessions. The store has only their hashes."""

import hmac
import secrets
from collections.abc import Sequence
from datetime import timedelta

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.credentials import Streams, digest
from keyvm.models.proofs import SESSION_NAME_LENGTH
from keyvm.store.database import Store
from keyvm.store.records import Record, now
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


def _name(secret_sha256: str) -> str:
    return secret_sha256[:SESSION_NAME_LENGTH]


class Sessions:
    def __init__(self, store: Store, streams: Streams) -> None:
        self._store = store
        self._streams = streams
        self._by_name: dict[str, SessionRecord] = {}

    async def load(self) -> None:
        await self._store.forget(SessionRecord, now() - _LIFETIME)
        await self._store.delete(*await self._store.find(SessionRecord, ends_with_daemon=True))
        self._by_name = {_name(one.secret_sha256): one for one in await self._store.find(SessionRecord)}

    def follow(self, session: SessionRecord, is_gone: bool) -> None:
        if is_gone:
            self._by_name.pop(_name(session.secret_sha256), None)
            self._streams.cut(session.id)
        else:
            self._by_name[_name(session.secret_sha256)] = session

    def of(self, person_id: str) -> list[SessionRecord]:
        """Return the person's living sessions, the oldest first."""
        return [
            one for one in self._by_name.values() if one.person_id == person_id and one.expires_at > now()
        ]

    def named(self, name: str) -> SessionRecord | None:
        session = self._by_name.get(name)
        return session if session and session.expires_at > now() else None

    async def start(self, person_id: str, *, ends_with_daemon: bool) -> tuple[SessionRecord, str]:
        token = PREFIX + secrets.token_urlsafe(32)
        session = SessionRecord(
            person_id=person_id,
            secret_sha256=digest(token),
            expires_at=now() + _LIFETIME,
            ends_with_daemon=ends_with_daemon,
        )
        oldest = [*self.of(person_id), session][:-_MOST_OF_A_PERSON]
        await self.end(*oldest, with_it=[session])
        self.follow(session, is_gone=False)
        return session, token

    def authenticate(self, token: str) -> SessionRecord:
        session = self.named(_name(given := digest(token)))
        if not session or not hmac.compare_digest(session.secret_sha256, given):
            raise signed_out()
        return session

    async def end(self, *sessions: SessionRecord, with_it: Sequence[Record] = ()) -> None:
        """End the sessions, and store `with_it` in the same transaction."""
        await self._store.save(*with_it, deleting=sessions)
        for session in sessions:
            self.follow(session, is_gone=True)

    def cut_streams(self, person_id: str) -> None:
        """Cut the open streams of all of the person's sessions."""
        for session in self.of(person_id):
            self._streams.cut(session.id)
