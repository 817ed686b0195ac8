"""Signing up, signing in, and changing a password."""

from dataclasses import dataclass, field

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.audit import Audit, Trail
from keyvm.features.accounts.credentials import dead_link
from keyvm.features.accounts.directory import Directory
from keyvm.features.accounts.invitations import Invitations
from keyvm.features.accounts.keys import Keys
from keyvm.features.accounts.oidc import Identity
from keyvm.features.accounts.people import People, person_view
from keyvm.features.accounts.sessions import Sessions
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.features.accounts.tickets import Tickets
from keyvm.models.accounts import PERMISSIONS
from keyvm.models.teams import (
    KeyRequest,
    LoginRequest,
    NewKey,
    PasswordChange,
    ResetRequest,
    SignedIn,
    SignupRequest,
)
from keyvm.store.team_records import InvitationRecord, MemberRecord, PersonRecord, SessionRecord

OPERATORS_EMAIL = "operator@localhost"
_SIGN_UPS = Rate(30, 3600)


def _wrong_password() -> KeyvmError:
    hint = "Try again, or ask the operator for a link that resets it."
    return KeyvmError(
        "unauthenticated", "The address or the password is wrong.", reason="invalid_credentials", hint=hint
    )


@dataclass(frozen=True)
class Visitor:
    address: str
    # A browser cannot tell the daemon from a program that takes its port on loopback once it has ended.
    is_local_browser: bool = False


@dataclass
class SignInService:
    is_open: bool
    people: People
    sessions: Sessions
    directory: Directory
    invitations: Invitations
    keys: Keys
    audit: Audit
    throttle: Throttle
    # Each ticket stands for a person. A link signs in, and a reset sets the password first.
    links: Tickets[PersonRecord] = field(default_factory=lambda: Tickets(minutes=5))
    resets: Tickets[PersonRecord] = field(default_factory=lambda: Tickets(minutes=1440))

    async def _note(
        self, person: PersonRecord, action: str, visitor: Visitor, outcome: str = "success"
    ) -> None:
        for organization in self.directory.memberships(person.id):
            trail = Trail(organization.id, actor=("user", person.id, person.email))
            self.audit.add(trail.event(action, outcome, visitor.address))
        # If a refusal waited for the store, its time would tell a stranger that the account exists.
        if outcome == "success":
            await self.audit.flush()

    async def _admit(
        self, person: PersonRecord, action: str, visitor: Visitor, first_key: NewKey | None = None
    ) -> SignedIn:
        session, token = await self.sessions.start(person.id, ends_with_daemon=visitor.is_local_browser)
        await self._note(person, action, visitor)
        return SignedIn(
            user=person_view(person),
            session_token=token,
            session_expires_at=session.expires_at,
            first_key=first_key,
        )

    async def operator(self) -> PersonRecord:
        """Return the operator, who is created at first use as the owner of the first organization."""
        async with self.directory.lock:
            if OPERATORS_EMAIL not in self.people.by_email:
                person = PersonRecord(email=OPERATORS_EMAIL, display_name="Operator", is_operator=True)
                organization_id = self.directory.operators_project.organization_id
                await self.directory.save(
                    person, MemberRecord(organization_id=organization_id, person_id=person.id, role="owner")
                )
                self.people.keep(person)
                await self.directory.note_members_changed(organization_id)
        return self.people.by_email[OPERATORS_EMAIL]

    def require_open(self) -> None:
        if not self.is_open:
            hint = "Ask for an invitation."
            raise KeyvmError(
                "forbidden", "Sign-up is closed on this server.", reason="signup_closed", hint=hint
            )

    async def _enrol(self, person: PersonRecord, invitations: list[InvitationRecord]) -> NewKey | None:
        """Add a person to the inviting organizations, or to a new one. Hold the directory's lock."""
        if not invitations:
            self.require_open()
        if person.email in self.people.by_email or person.email == OPERATORS_EMAIL:
            hint = "Sign in the way that you did before."
            raise KeyvmError("conflict", "This address has an account.", reason="email_taken", hint=hint)
        for invitation in invitations:
            await self.invitations.accept(invitation, person, person)
            self.people.keep(person)
        if invitations:
            return None
        project = await self.directory.create_organization(
            person.display_name or person.email[:100], person.id, person
        )
        self.people.keep(person)
        return await self.keys.create(
            project.id, KeyRequest(name="First key", tool_permissions=list(PERMISSIONS)), person.id
        )

    async def sign_up(self, request: SignupRequest, visitor: Visitor) -> SignedIn:
        if request.invitation:
            await self.invitations.find(request.invitation)
        else:
            self.require_open()
            self.throttle.admit("sign-ups", (("sign-up", visitor.address), _SIGN_UPS))
        password_hash = await self.people.hash(request.password)
        person = PersonRecord(
            email=request.email, display_name=request.display_name, password_hash=password_hash
        )
        async with self.directory.lock:
            invitations = [await self.invitations.find(request.invitation)] if request.invitation else []
            first_key = await self._enrol(person, invitations)
        return await self._admit(person, "sign_up", visitor, first_key)

    async def with_password(self, request: LoginRequest, visitor: Visitor) -> SignedIn:
        if person := await self.people.verify(request.email, request.password, visitor.address):
            return await self._admit(person, "sign_in", visitor)
        if person := self.people.by_email.get(request.email):
            await self._note(person, "sign_in", visitor, "denied")
        raise _wrong_password()

    def _require_current(self, person: PersonRecord) -> None:
        """Refuse a link from before the person's present password."""
        if self.people.by_id[person.id] is not person:
            raise dead_link()

    async def with_link(self, token: str, visitor: Visitor) -> SignedIn:
        with self.links.redeeming(token) as person:
            self._require_current(person)
            return await self._admit(person, "sign_in", visitor)

    async def with_identity(self, identity: Identity, visitor: Visitor) -> SignedIn:
        """Sign in or sign up with an OpenID identity.

        It is never matched to an existing account by address, since nobody has verified that account's.
        """
        async with self.directory.lock:
            known = next((one for one in self.people.by_id.values() if one.identity == identity.id), None)
            if not known:
                if not identity.email:
                    message = "The provider gave no verified address."
                    hint = "Verify yours there. If it verifies none, the operator can set KEYVM_OIDC_DOMAINS."
                    raise KeyvmError("forbidden", message, reason="email_unverified", hint=hint)
                person = PersonRecord(email=identity.email, display_name=identity.name, identity=identity.id)
                first_key = await self._enrol(person, await self.invitations.pending(email=identity.email))
                return await self._admit(person, "sign_up", visitor, first_key)
        return await self._admit(known, "sign_in", visitor)

    async def change_password(self, session: SessionRecord, change: PasswordChange, visitor: Visitor) -> None:
        """Change the password, and end the person's other sessions."""
        person = self.people.by_id[session.person_id]
        if person.password_hash and not await self.people.verify(
            person.email, change.current_password, visitor.address
        ):
            raise KeyvmError(
                "forbidden", "The current password is wrong.", reason="invalid_credentials", hint="Try again."
            )
        await self._set_password(person, change.new_password, keeping=session)
        await self._note(person, "change_password", visitor)

    async def _set_password(self, person: PersonRecord, password: str, keeping: SessionRecord | None) -> None:
        """Store the password and end the person's other sessions, in one transaction."""
        changed = await self.people.with_password(person, password)
        async with self.directory.lock:
            others = [one for one in self.sessions.of(person.id) if one != keeping]
            await self.sessions.end(*others, with_it=[changed])
            self.people.keep(changed)

    async def reset_password(self, request: ResetRequest, visitor: Visitor) -> SignedIn:
        with self.resets.redeeming(request.token) as person:
            self._require_current(person)
            await self._set_password(person, request.new_password, keeping=None)
        return await self._admit(self.people.by_id[person.id], "reset_password", visitor)
