"""Invitations to an organization. Each is a link that works once, for one address."""

import secrets
from datetime import timedelta

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.credentials import dead_link, digest, require_room
from keyvm.features.accounts.directory import MANAGERS, Directory, require_role
from keyvm.models.teams import InvitationRequest
from keyvm.store.database import Store
from keyvm.store.records import Record, now
from keyvm.store.team_records import InvitationRecord, MemberRecord, PersonRecord

_LIFETIME = timedelta(days=7)
_MOST_PENDING = 1000


class Invitations:
    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory

    def _is_valid(self, invitation: InvitationRecord) -> bool:
        """Tell whether the invitation is unexpired, and its sender could still send it."""
        sender = self._directory.members[invitation.organization_id].get(invitation.invited_by)
        roles = ("owner",) if invitation.role == "owner" else MANAGERS
        return invitation.expires_at > now() and sender is not None and sender.role in roles

    async def pending(self, **equal: object) -> list[InvitationRecord]:
        return list(filter(self._is_valid, await self._store.find(InvitationRecord, **equal)))

    async def create(self, sender: MemberRecord, request: InvitationRequest) -> tuple[InvitationRecord, str]:
        """Create an invitation, replacing any to the same address. Return it with its token."""
        require_role(sender, ("owner",) if request.role == "owner" else MANAGERS)
        token = f"kvi_{secrets.token_urlsafe(32)}"
        invitation = InvitationRecord(
            organization_id=sender.organization_id,
            email=request.email,
            role=request.role,
            secret_sha256=digest(token),
            invited_by=sender.person_id,
            expires_at=now() + _LIFETIME,
        )
        async with self._directory.lock:
            others = await self._store.find(InvitationRecord, organization_id=sender.organization_id)
            void = [one for one in others if one.email == request.email or not self._is_valid(one)]
            require_room(len(others) - len(void), _MOST_PENDING, "open invitations")
            await self._store.save(invitation, deleting=void)
        return invitation, token

    async def revoke(self, organization_id: str, invitation_id: str) -> InvitationRecord:
        async with self._directory.lock:
            if not (found := await self.pending(id=invitation_id, organization_id=organization_id)):
                raise no_such("invitation")
            await self._store.delete(*found)
        return found[0]

    async def find(self, token: str) -> InvitationRecord:
        if found := await self.pending(secret_sha256=digest(token)):
            return found[0]
        raise dead_link()

    async def accept(
        self, invitation: InvitationRecord, person: PersonRecord, *with_it: Record
    ) -> MemberRecord:
        """Add the person, or leave a member's role as it is.

        The caller holds the directory's lock from before it looked the invitation up.
        """
        if invitation.email != person.email:
            hint = "Sign in, or sign up, with that address."
            raise KeyvmError(
                "forbidden", f"The invitation is for {invitation.email}.", reason="other_email", hint=hint
            )
        organization_id = invitation.organization_id
        member = self._directory.members[organization_id].get(person.id) or MemberRecord(
            organization_id=organization_id, person_id=person.id, role=invitation.role
        )
        await self._directory.save(*with_it, member, deleting=[invitation])
        await self._directory.note_members_changed(organization_id)
        return member
