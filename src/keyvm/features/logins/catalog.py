"""An organization's saved logins."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.credentials import require_room
from keyvm.features.accounts.directory import MANAGERS, WORKERS, Directory, Membership, require_role
from keyvm.features.approvals.policies import Policies
from keyvm.features.approvals.requests import Requests
from keyvm.features.logins.values import normal_totp, require_fit
from keyvm.models.logins import (
    MAX_PASSKEYS,
    Creator,
    Credential,
    LoginChange,
    NewLogin,
    Passkey,
    Revealed,
    SiteLogin,
    Values,
)
from keyvm.resources.secrets.vault import Vault
from keyvm.store.consent_records import LoginLinkRecord, LoginRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.records import Record, now
from keyvm.store.team_records import PersonRecord

Login = LoginRecord
_MOST_IN_AN_ORGANIZATION = 1000


def origins_of(login: LoginRecord) -> list[str]:
    return [login.site, *login.related_origins]


def login_view(login: LoginRecord) -> SiteLogin:
    shown = {
        "owner_user_id": login.owner_id,
        "scope": "project" if login.project_id else "agents",
        "scope_id": login.project_id or login.organization_id,
        "created_by": Creator(kind="user" if login.owner_id else "agent", name=login.created_by),
    }
    return SiteLogin.model_validate(vars(login) | shown)


def require_owner(login: LoginRecord, member: Membership) -> None:
    """Refuse all but the login's owner. Whoever could change its sites could learn its values."""
    if not login.owner_id:
        require_role(member, MANAGERS)
    elif login.owner_id != member.person_id:
        raise KeyvmError(
            "forbidden",
            "Only the person who saved a login may do this.",
            reason="not_yours",
            hint="Ask them.",
        )
    elif login.is_taken_over:
        raise KeyvmError(
            "forbidden",
            f"This login was saved by {login.created_by}, and its values are not yours to see or move.",
            reason="not_yours",
            hint="Delete it, and save one of your own.",
        )


def _project_for(scope: str, project_id: str | None) -> str | None:
    if scope == "project" and not project_id:
        raise KeyvmError("validation_failed", "The scope `project` needs a project.", hint="Give project_id.")
    return project_id if scope == "project" else None


class Logins:
    def __init__(
        self, store: Store, vault: Vault, directory: Directory, policies: Policies, requests: Requests
    ) -> None:
        self._store = store
        self._vault = vault
        self._directory = directory
        self._policies = policies
        self._requests = requests

    def locked(self, organization_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the lock for the organization's logins. Take it before the approvals' lock."""
        return self._store.locked(f"logins {organization_id}")

    def values(self, login: LoginRecord) -> Values:
        return Values.model_validate_json(self._vault.open(login.sealed, login.id))

    async def _seal(self, login: LoginRecord, given: Values) -> LoginRecord:
        totp = given.totp and normal_totp(given.totp)
        values = Values(password=given.password, totp=totp, passkeys=given.passkeys)
        for passkey in values.passkeys:
            require_fit(passkey, origins_of(login))
        return replace(
            login,
            sealed=await self._vault.seal(values.model_dump_json(), login.id),
            has_password=bool(values.password),
            has_totp=bool(totp),
            passkey_count=len(values.passkeys),
            version=login.version + 1,
            updated_at=now(),
        )

    async def is_in_use(self, organization_id: str) -> bool:
        return bool(await self._store.values(LoginRecord, "id", organization_id=organization_id))

    async def find(self, organization_id: str, project_id: str | None, site: str | None) -> list[LoginRecord]:
        return [
            login
            for login in await self._store.find(LoginRecord, organization_id=organization_id)
            if (not project_id or login.project_id in (None, project_id))
            and site in (None, *origins_of(login))
        ]

    async def get(self, login_id: str, organization_ids: list[str]) -> LoginRecord:
        login = await self._store.find_one(LoginRecord, id=login_id)
        if not login or login.organization_id not in organization_ids:
            raise no_such("login")
        return login

    async def _require_distinct(self, login: LoginRecord) -> None:
        others = [one for one in await self.find(login.organization_id, None, None) if one.id != login.id]
        require_room(len(others), _MOST_IN_AN_ORGANIZATION, "logins in an organization")
        identity = login.site, login.username, login.project_id
        if any((one.site, one.username, one.project_id) == identity for one in others):
            raise KeyvmError(
                "conflict",
                f"A login of {login.username} for {login.site} is saved already.",
                reason="login_exists",
                hint="Change or delete that one.",
            )

    async def prepare(self, login: LoginRecord, values: Values) -> LoginRecord:
        """Return the login with its values sealed, to be stored while the lock is held."""
        if login.owner_id:
            # Its owner may have been removed while the request waited for the lock.
            require_role(self._directory.member(login.organization_id, login.owner_id), WORKERS)
        await self._require_distinct(login)
        return await self._seal(login, values)

    async def prepare_asked(
        self, person: PersonRecord, site: str, asked: RequestRecord | LoginLinkRecord, credential: Credential
    ) -> LoginRecord:
        login = LoginRecord(
            organization_id=asked.organization_id,
            project_id=_project_for(credential.scope, asked.project_id),
            owner_id=person.id,
            created_by=person.email,
            site=site,
            username=credential.username,
        )
        return await self.prepare(login, credential)

    async def add(
        self, organization_id: str, project_id: str | None, person: PersonRecord, request: NewLogin
    ) -> SiteLogin:
        login = LoginRecord(
            organization_id=organization_id,
            project_id=_project_for(request.scope, project_id),
            owner_id=person.id,
            created_by=person.email,
            **request.model_dump(include={"site", "related_origins", "username"}),
        )
        async with self.locked(organization_id):
            login = await self.prepare(login, request)
            await self._store.save(login)
        await self._requests.withdraw_requests_for(login)
        return login_view(login)

    async def change(self, known: LoginRecord, change: LoginChange) -> SiteLogin:
        async with self.locked(known.organization_id):
            login = await self.get(known.id, [known.organization_id])
            if login.owner_id != known.owner_id:
                raise no_such("login")
            fields = change.model_dump(include={"site", "username", "related_origins"}, exclude_none=True)
            if change.scope or change.project_id:
                scope = change.scope or "project"
                fields["project_id"] = _project_for(scope, change.project_id or login.project_id)
            new = {name: getattr(change, name) for name in change.model_fields_set & {*Values.model_fields}}
            login = await self.prepare(replace(login, **fields), self.values(login).model_copy(update=new))
            await self._store.save(login)
        return login_view(login)

    async def note_use(self, known: LoginRecord, used: Passkey | None) -> None:
        """Record a use, and store the passkey that was used.

        The guest can add a passkey but replace none, and a counter only rises, since sites refuse one that
        goes back.
        """
        async with self.locked(known.organization_id):
            login = replace(await self.get(known.id, [known.organization_id]), last_used_at=now())
            if used:
                values = self.values(login)
                same = [one for one in values.passkeys if one.credential_id == used.credential_id]
                for passkey in same:
                    passkey.sign_count = max(passkey.sign_count, used.sign_count)
                if not same:
                    require_room(len(values.passkeys), MAX_PASSKEYS, "passkeys in a login")
                    values.passkeys.append(used)
                login = await self._seal(login, values)
            await self._store.save(login)

    def reveal(self, login: LoginRecord) -> Revealed:
        return Revealed(username=login.username, **dict(self.values(login)))

    async def owned_by(self, member: Membership) -> list[LoginRecord]:
        return await self._store.find(
            LoginRecord, organization_id=member.organization_id, owner_id=member.person_id
        )

    @contextlib.asynccontextmanager
    async def deletion(
        self, organization_id: str, actor: str, logins: Sequence[LoginRecord]
    ) -> AsyncIterator[list[Record]]:
        """Yield the records to store as these logins are deleted. The logins' lock must be held."""
        async with self._policies.locked(organization_id):
            yield await self._policies.without_logins(organization_id, actor, {one.id for one in logins})

    async def remove(self, login: LoginRecord, actor: str) -> None:
        organization_id = login.organization_id
        async with self.locked(organization_id), self.deletion(organization_id, actor, [login]) as changed:
            await self._store.save(*changed, deleting=[login])
