"""Deleting projects, organizations and people.

Workspaces and volumes are never deleted from here: each has its own rules and, in a cluster, its own node.
A caller deletes them first. Every step can be repeated, so a deletion that fails halfway can be sent again.
"""

from dataclasses import dataclass, replace

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.service import Accounts
from keyvm.features.consent import Consent
from keyvm.models.teams import Contents
from keyvm.store.consent_records import LoginRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.records import BuildRecord, ProjectRecord, SecretRecord, WorkspaceRecord, now
from keyvm.store.team_records import PersonRecord
from keyvm.workspaces.assembly import Workspaces

_OBSTACLES = ("workspaces", "volumes", "unfinished_builds")


def _refuse(message: str, reason: str, hint: str) -> KeyvmError:
    return KeyvmError("conflict", message, reason=reason, hint=hint)


def _require_empty(contents: Contents) -> None:
    if left := contents.in_words(*_OBSTACLES):
        hint = "Delete or cancel those first. Only the operator can delete a workspace with host folders."
        raise _refuse(f"It still has {left}.", "not_empty", hint)


@dataclass
class Removals:
    store: Store
    accounts: Accounts
    consent: Consent
    workspaces: Workspaces

    def __post_init__(self) -> None:
        self._directory = self.accounts.directory

    async def _count(
        self, kind: type[WorkspaceRecord | BuildRecord | SecretRecord | LoginRecord], **equal: object
    ) -> int:
        return len(await self.store.values(kind, "id", **equal))

    async def contents_of_project(self, project: ProjectRecord) -> Contents:
        volumes = self.workspaces.volumes.visible(project.organization_id, project.id, shared=False)
        living = await self.store.find(WorkspaceRecord, project_id=project.id, deleted_at=None)
        return Contents(
            workspaces=sum(one.purpose != "scratch" for one in living),
            volumes=sum(not one.deleted_at for one in volumes),
            unfinished_builds=await self._count(BuildRecord, project_id=project.id, completed_at=None),
            api_keys=len(self.accounts.keys.living_in(project.id)),
            secrets=await self._count(SecretRecord, project_id=project.id, deleted_at=None),
            logins=await self._count(LoginRecord, project_id=project.id),
        )

    def _templates(self, organization_id: str) -> list[str]:
        catalog = self.workspaces.catalog
        return [
            slug
            for slug in catalog.slugs(organization_id)
            if catalog.versions(organization_id, slug)[0].template
        ]

    async def contents_of_organization(self, organization_id: str) -> Contents:
        projects = [
            await self.contents_of_project(one) for one in self._directory.projects_of(organization_id)
        ]
        sums = {name: sum(getattr(one, name) for one in projects) for name in Contents.model_fields}
        own = {
            "logins": await self._count(LoginRecord, organization_id=organization_id),
            "projects": len(projects),
            "members": len(self._directory.members[organization_id]),
            "templates": len(self._templates(organization_id)),
            "agent_accounts": len((await self.consent.agent_accounts.listing(organization_id)).accounts),
        }
        return Contents(**sums | own)

    async def _end_project(self, project: ProjectRecord, actor: str) -> None:
        """Erase the project's secrets and logins, and end it with its keys. The directory's lock is held."""
        for secret in await self.store.find(SecretRecord, project_id=project.id, deleted_at=None):
            await self.workspaces.environment.delete_secret(project.id, secret.id)
        for login in await self.store.find(LoginRecord, project_id=project.id):
            await self.consent.logins.remove(login, actor)
        async with self.consent.policies.editing(project.organization_id, actor) as edit:
            waiting = await self.store.unexpired(RequestRecord, project_id=project.id)
            edit.records += [replace(one, expires_at=now()) for one in waiting]
            for rule in edit.rules:
                if rule.project_id == project.id:
                    edit.remove_rule(rule)
        keys = [replace(one, revoked_at=now()) for one in self.accounts.keys.living_in(project.id)]
        await self._directory.save(replace(self._directory.projects[project.id], deleted_at=now()), *keys)
        for key in keys:
            self.accounts.keys.follow(key)

    async def delete_project(self, project: ProjectRecord, actor: str) -> None:
        async with self._directory.lock:
            if project.id == self._directory.operators_project.id:
                raise _refuse("The operator's own project stays.", "operators_own", "Delete its workspaces.")
            if len(self._directory.projects_of(project.organization_id)) == 1:
                hint = "Create another first, or delete the organization."
                raise _refuse("An organization needs a project.", "last_project", hint)
            _require_empty(await self.contents_of_project(project))
            await self._end_project(project, actor)

    async def delete_organization(self, organization_id: str, actor: str) -> None:
        """Delete all but its usage and its audit log, which the operator may have to account for."""
        directory = self._directory
        async with directory.lock:
            if organization_id == directory.operators_project.organization_id:
                raise _refuse(
                    "The operator's own organization stays.", "operators_own", "Remove its members."
                )
            _require_empty(await self.contents_of_organization(organization_id))
            for slug in self._templates(organization_id):
                await self.workspaces.catalog.delete(self.workspaces.catalog.versions(organization_id, slug))
            for login in await self.store.find(LoginRecord, organization_id=organization_id):
                await self.consent.logins.remove(login, actor)
            agent_accounts = self.consent.agent_accounts
            for listed in (await agent_accounts.listing(organization_id)).accounts:
                await agent_accounts.remove(await agent_accounts.get(listed.id, [organization_id]))
            for project in directory.projects_of(organization_id):
                await self._end_project(project, actor)
            members = list(directory.members[organization_id].values())
            organization = replace(directory.organizations[organization_id], deleted_at=now())
            await directory.save(organization, deleting=members)
            for member in members:
                self.accounts.cut_streams(member)

    async def delete_person(self, person: PersonRecord) -> None:
        """Take the person out of every organization, and forget their address, name and password."""
        directory = self._directory
        if person.is_operator:
            raise _refuse("The operator's account stays.", "operators_own", "It belongs to this server.")
        members = [directory.member(one.id, person.id) for one in directory.memberships(person.id)]
        for member in members:
            others = (one for one in directory.members[member.organization_id].values() if one is not member)
            if not any(one.role == "owner" for one in others):
                name = directory.organizations[member.organization_id].name
                hint = "Make someone else an owner, or delete the organization."
                raise _refuse(f"{person.email} is the only owner of {name}.", "last_owner", hint)
        for member in members:
            await self.consent.departures.change_role(member, person.id, None, [])
        # The row stays, since invitations and the audit log name it. No address has this form.
        nobody = PersonRecord(id=person.id, created_at=person.created_at, email=f"deleted {person.id}")
        async with directory.lock:
            await self.accounts.sessions.end(*self.accounts.sessions.of(person.id), with_it=[nobody])
            self.accounts.people.keep(nobody)
