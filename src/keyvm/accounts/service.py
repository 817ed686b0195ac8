"""The parts of the accounts put together."""

from pathlib import Path

from keyvm.accounts.audit import Audit
from keyvm.accounts.connectors import Connectors
from keyvm.accounts.credentials import Streams
from keyvm.accounts.directory import WORKERS, Directory
from keyvm.accounts.feedback import Inbox
from keyvm.accounts.invitations import Invitations
from keyvm.accounts.keys import Keys
from keyvm.accounts.oidc import Oidc
from keyvm.accounts.people import People
from keyvm.accounts.replays import Replays
from keyvm.accounts.sessions import Sessions
from keyvm.accounts.signing_in import SigningIn
from keyvm.accounts.throttle import Throttle
from keyvm.accounts.tokens import Tokens
from keyvm.models.teams import Member, Role
from keyvm.settings import DaemonSettings
from keyvm.store.database import Store
from keyvm.store.team_records import MemberRecord


class Accounts:
    def __init__(self, store: Store, settings: DaemonSettings, tokens: Tokens) -> None:
        self.tokens = tokens
        self.streams, self.throttle = streams, throttle = Streams(), Throttle()
        self.replays = Replays()
        self.audit = Audit(store)
        self.directory = directory = Directory(store)
        self.people = People(store, throttle)
        self.sessions = Sessions(store, streams)
        self.keys = keys = Keys(store, directory, streams)
        self.invitations = Invitations(store, directory)
        self.connectors = Connectors(store, directory, keys, tokens)
        self.inbox = Inbox(store, throttle)
        self.oidc = Oidc(settings) if settings.oidc_issuer else None
        self.signing_in = SigningIn(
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

    def member_view(self, member: MemberRecord) -> Member:
        person = self.people.by_id[member.person_id]
        return Member(
            user_id=person.id,
            email=person.email,
            display_name=person.display_name,
            role=member.role,
            joined_at=member.created_at,
        )

    async def change_role(self, actor: MemberRecord, person_id: str, role: Role | None) -> None:
        """With None, the person is removed. The keys that they made belong to the project, and stay."""
        await self.directory.change_role(actor, person_id, role)
        if role not in WORKERS:
            await self.shut_out(actor.organization_id, person_id)

    def follow_member(self, member: MemberRecord, is_gone: bool) -> None:
        """A change that another node of the cluster has stored."""
        before = self.directory.members[member.organization_id].get(member.person_id)
        self.directory.follow(member, is_gone)
        if before and (is_gone or member.role not in WORKERS or (before.seated_at and not member.seated_at)):
            self.sessions.cut_streams(member.person_id)

    async def shut_out(self, organization_id: str, person_id: str) -> None:
        self.sessions.cut_streams(person_id)
        await self.keys.revoke_connectors(organization_id, person_id)
