"""Organizations, their projects and their members. All of them are cached in memory."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keyvm.common.errors import KeyvmError, no_such
from keyvm.common.events import Events
from keyvm.features.accounts.credentials import require_room
from keyvm.models.egress import EgressPolicy
from keyvm.models.teams import Organization, Role
from keyvm.store.database import Store
from keyvm.store.records import OrganizationRecord, ProjectRecord, Record
from keyvm.store.team_records import MemberRecord

Membership = MemberRecord
EVERYONE: tuple[Role, ...] = ("owner", "admin", "member", "billing")
WORKERS: tuple[Role, ...] = ("owner", "admin", "member")
MANAGERS: tuple[Role, ...] = ("owner", "admin")
SEAT_KEEPERS: tuple[Role, ...] = ("owner", "admin", "billing")
PAYERS: tuple[Role, ...] = ("owner", "billing")
_MOST_ORGANIZATIONS = 100
_MOST_PROJECTS = 1000


def require_role(member: MemberRecord, roles: tuple[Role, ...]) -> None:
    if member.role not in roles:
        message = f"Your role, {member.role}, cannot do this."
        hint = f"Ask someone with one of these roles: {', '.join(roles)}."
        raise KeyvmError("forbidden", message, reason="role_required", hint=hint)


def as_ceiling(policy: EgressPolicy | None) -> dict[str, Any] | None:
    """Return a network ceiling as it is stored, which is None if it allows everything."""
    return policy.model_dump() if policy and policy.mode != "internet" else None


@dataclass(frozen=True)
class MembersChanged:
    """This event is awaited while the directory's lock is held."""

    organization_id: str


class Directory:
    def __init__(self, store: Store, events: Events) -> None:
        self._events = events
        self._store = store
        self.organizations: dict[str, OrganizationRecord] = {}
        self.projects: dict[str, ProjectRecord] = {}
        # The keys are the organization's id and then the person's.
        self.members: dict[str, dict[str, MemberRecord]] = {}

    async def note_members_changed(self, organization_id: str) -> None:
        await self._events.emit_and_wait(MembersChanged(organization_id))

    @property
    def lock(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the lock that is held for every change to an organization, project, member or key."""
        return self._store.locked("directory")

    async def load(self) -> None:
        for kind in (OrganizationRecord, ProjectRecord, MemberRecord):
            self._keep(*await self._store.find(kind))
        if not self.projects:
            organization = OrganizationRecord(name="local")
            await self.save(organization, ProjectRecord(organization_id=organization.id, name="default"))

    def _keep(self, *records: Record) -> None:
        for record in records:
            if isinstance(record, OrganizationRecord):
                self.organizations[record.id] = record
                self.members.setdefault(record.id, {})
            elif isinstance(record, ProjectRecord):
                self.projects[record.id] = record
            elif isinstance(record, MemberRecord):
                self.members[record.organization_id][record.person_id] = record

    def follow(self, record: Record, is_gone: bool) -> None:
        if isinstance(record, MemberRecord) and is_gone:
            self.members[record.organization_id].pop(record.person_id, None)
        else:
            self._keep(record)

    async def save(self, *records: Record, deleting: Sequence[Record] = ()) -> None:
        await self._store.save(*records, deleting=deleting)
        self._keep(*records)
        for record in deleting:
            self.follow(record, is_gone=True)

    @property
    def operators_project(self) -> ProjectRecord:
        return next(iter(self.projects.values()))

    def projects_of(self, organization_id: str) -> list[ProjectRecord]:
        living = (one for one in self.projects.values() if not one.deleted_at)
        return [one for one in living if one.organization_id == organization_id]

    def view(self, member: MemberRecord) -> Organization:
        name = self.organizations[member.organization_id].name
        return Organization(id=member.organization_id, name=name, role=member.role)

    def memberships(self, person_id: str) -> list[Organization]:
        return [self.view(members[person_id]) for members in self.members.values() if person_id in members]

    def member(self, organization_id: str, person_id: str, missing: str = "organization") -> MemberRecord:
        if member := self.members.get(organization_id, {}).get(person_id):
            return member
        raise no_such(missing)

    def member_of_project(self, project_id: str, person_id: str) -> MemberRecord:
        project = self.projects.get(project_id)
        is_living = project and not project.deleted_at
        return self.member(project.organization_id if project and is_living else "", person_id, "project")

    async def create_organization(self, name: str, person_id: str, *with_it: Record) -> ProjectRecord:
        """Create an organization with one owner and one project. The lock must be held."""
        require_room(len(self.memberships(person_id)), _MOST_ORGANIZATIONS, "organizations for a person")
        organization = OrganizationRecord(name=name)
        project = ProjectRecord(organization_id=organization.id, name="default")
        owner = MemberRecord(organization_id=organization.id, person_id=person_id, role="owner")
        await self.save(*with_it, organization, project, owner)
        await self.note_members_changed(organization.id)
        return project

    def _require_free_name(self, project: ProjectRecord) -> None:
        others = (one for one in self.projects_of(project.organization_id) if one.id != project.id)
        if project.name.casefold() in (one.name.casefold() for one in others):
            raise KeyvmError(
                "conflict",
                "A project has this name.",
                reason="name_taken",
                hint="Choose another.",
                details={"field": "name"},
            )

    async def add_project(self, organization_id: str, name: str) -> ProjectRecord:
        async with self.lock:
            require_room(
                len(self.projects_of(organization_id)), _MOST_PROJECTS, "projects in an organization"
            )
            self._require_free_name(project := ProjectRecord(organization_id=organization_id, name=name))
            await self.save(project)
        return project

    async def rename_organization(self, organization_id: str, name: str) -> None:
        async with self.lock:
            await self.save(replace(self.organizations[organization_id], name=name))

    async def update_project(self, project_id: str, **fields: Any) -> ProjectRecord:
        async with self.lock:
            self._require_free_name(project := replace(self.projects[project_id], **fields))
            await self.save(project)
        return project

    def require_may_change(self, actor: MemberRecord, person_id: str, role: Role | None) -> MemberRecord:
        """Return the member, if the actor may give them this role or, with None, remove them.

        Anyone may leave. The lock must be held.
        """
        organization_id = actor.organization_id
        actor = self.member(organization_id, actor.person_id)
        member = self.member(organization_id, person_id, "member")
        if role or member is not actor:
            require_role(actor, ("owner",) if "owner" in (member.role, role) else MANAGERS)
        owners = [one for one in self.members[organization_id].values() if one.role == "owner"]
        if owners == [member] and role != "owner":
            hint = "Make someone else an owner first."
            raise KeyvmError("conflict", "An organization needs an owner.", reason="last_owner", hint=hint)
        return member
