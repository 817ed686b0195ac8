"""The services for people, keys and organizations, wired together."""

from dataclasses import replace
from pathlib import Path

from keyvm.common.events import Events
from keyvm.common.settings import DaemonSettings
from keyvm.features.accounts.audit import Audit
from keyvm.features.accounts.connectors import Connectors
from keyvm.features.accounts.credentials import Streams
from keyvm.features.accounts.directory import WORKERS, Directory
from keyvm.features.accounts.feedback import Inbox
from keyvm.features.accounts.invitations import Invitations
from keyvm.features.accounts.keys import Keys, issuer_of
from keyvm.features.accounts.oidc import Oidc
from keyvm.features.accounts.people import People
from keyvm.features.accounts.replays import Replays
from keyvm.features.accounts.sessions import Sessions
from keyvm.features.accounts.sign_in import SignInService
from keyvm.features.accounts.throttle import Throttle
from keyvm.features.accounts.tokens import Tokens
from keyvm.models.teams import Member
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import MemberRecord


class Accounts:
    def __init__(
        self, store: Store, settings: DaemonSettings, tokens: Tokens, events: Events, internal_secret: bytes
    ) -> None:
        self.tokens = tokens
        self.streams = streams = Streams()
        self.throttle = throttle = Throttle()
        self.replays = Replays()
        self.audit = Audit(store)
        self.directory = directory = Directory(store, events)
        self.people = People(store, throttle)
        self.sessions = Sessions(store, streams)
        self.keys = keys = Keys(store, directory, streams, internal_secret)
        self.invitations = Invitations(store, directory)
        self.connectors = Connectors(store, directory, keys, tokens)
        self.inbox = Inbox(store, throttle)
        self.oidc = Oidc(settings) if settings.oidc_issuer else None
        self.sign_in = SignInService(
            settings.signup == "open",
            self.people,
            self.sessions,
            directory,
            self.invitations,
            keys,
            self.audit,
            throttle,
        )

    async def load(self, operators_key_file: Path | None) -> None:
        for part in (self.directory, self.people, self.sessions):
            await part.load()
        await self.keys.load(operators_key_file)

    async def is_operator_alone(self, project_id: str) -> bool:
        """Tell whether nobody else can ever have worked in the project."""
        has_others = any(not person.is_operator for person in self.people.by_id.values())
        return not has_others and not await self.keys.has_ever_issued(project_id)

    def secret_hash_of(self, name: str) -> str | None:
        """Return the stored hash of the living key or session that has this public name."""
        credential = self.keys.living(name) or self.sessions.named(name)
        return credential.secret_sha256 if credential else None

    async def rename_person(self, person_id: str, name: str | None) -> None:
        async with self.directory.lock:
            await self.directory.save(person := replace(self.people.by_id[person_id], display_name=name))
            self.people.keep(person)

    def member_view(self, member: MemberRecord) -> Member:
        person = self.people.by_id[member.person_id]
        return Member(
            user_id=person.id,
            email=person.email,
            display_name=person.display_name,
            role=member.role,
            joined_at=member.created_at,
        )

    def follow_member(self, member: MemberRecord, is_gone: bool) -> None:
        """Apply a change that another node of the cluster has stored."""
        before = self.directory.members[member.organization_id].get(member.person_id)
        self.directory.follow(member, is_gone)
        if before and (is_gone or member.role not in WORKERS or (before.seated_at and not member.seated_at)):
            self.cut_streams(member)

    def cut_streams(self, member: MemberRecord) -> None:
        """Cut the member's open streams. They can reopen those that they are still allowed."""
        self.sessions.cut_streams(member.person_id)
        self.streams.cut(issuer_of(member.organization_id, member.person_id))

    def is_valid_issuer(self, issuer: str) -> bool:
        """Tell whether a `Caller.issuer` is still in place. A key that has merely expired still counts."""
        organization_id, is_person, person_id = issuer.partition("/")
        if not is_person:
            return not self.keys.is_revoked(issuer)
        member = self.directory.members.get(organization_id, {}).get(person_id)
        return bool(member and member.role in WORKERS)

    async def unseat(self, member: MemberRecord) -> None:
        """Take the member's seat, and end their connectors with it. The directory's lock must be held."""
        connectors = [
            replace(one, revoked_at=now()) for one in self.keys.made_by(member) if one.oauth_client_id
        ]
        await self.directory.save(replace(member, seated_at=None), *connectors)
        for key in connectors:
            self.keys.follow(key)
        self.cut_streams(member)
