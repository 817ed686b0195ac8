"""An organization's saved logins."""

import contextlib
from collections.abc import AsyncIterator

from keyvm.accounts.credentials import require_room
from keyvm.accounts.directory import MANAGERS, WORKERS, Directory, Membership, require_role
from keyvm.approvals.requests import Requests
from keyvm.errors import KeyvmError, no_such
from keyvm.logins.values import normal_totp, require_fit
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
from keyvm.secrets.vault import Vault
from keyvm.store.consent_records import LoginLinkRecord, LoginRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.records import now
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
    """Whoever could change where a login may be filled in could learn it."""
    if not login.owner_id:
        require_role(member, MANAGERS)
    elif login.owner_id != member.person_id:
        raise KeyvmError(
            "forbidden",
            "Only the person who saved a login may do this.",
            reason="not_yours",
            hint="Ask them.",
        )


def _project_for(scope: str, project_id: str | None) -> str | None:
    if scope == "project" and not project_id:
        raise KeyvmError("validation_failed", "The scope `project` needs a project.", hint="Give project_id.")
    return project_id if scope == "project" else None


class Logins:
    def __init__(self, store: Store, vault: Vault, directory: Directory, requests: Requests) -> None:
        self._store = store
        self._vault = vault
        self._directory = directory
        self._requests = requests

    def locked(self, organization_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """It is taken before that of the approvals."""
        return self._store.locked(f"logins {organization_id}")

    def values(self, login: LoginRecord) -> Values:
        return Values.model_validate_json(self._vault.open(login.sealed, login.id))

    def _seal(self, login: LoginRecord, given: Values) -> None:
        totp = given.totp and normal_totp(given.totp)
        values = Values(password=given.password, totp=totp, passkeys=given.passkeys)
        for passkey in values.passkeys:
            require_fit(passkey, origins_of(login))
        login.sealed = self._vault.seal(values.model_dump_json(), login.id)
        login.has_password, login.has_totp = bool(values.password), bool(totp)
        login.passkey_count, login.version, login.updated_at = len(values.passkeys), login.version + 1, now()

    async def is_in_use(self, organization_id: str) -> bool:
        return bool(await self._store.values(LoginRecord, "id", organization_id=organization_id))

    async def find(self, organization_id: str, project_id: str | None, site: str | None) -> list[LoginRecord]:
        return [
            login
            for login in await self._store.find(LoginRecord, organization_id=organization_id)
            if (not project_id or login.project_id in (None, project_id))
            and site in (None, *origins_of(login))
        ]

    def is_lent(self, login: LoginRecord) -> bool:
        """A person's logins stop working when they leave."""
        member = self._directory.members[login.organization_id].get(login.owner_id or "")
        return not login.owner_id or bool(member and member.role in WORKERS)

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
        """Ready to be stored while the lock is held."""
        await self._require_distinct(login)
        self._seal(login, values)
        return login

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
            await self._store.save(await self.prepare(login, request))
        await self._requests.withdraw_wishes_for(login)
        return login_view(login)

    @contextlib.asynccontextmanager
    async def _editing(self, known: LoginRecord) -> AsyncIterator[LoginRecord]:
        async with self.locked(known.organization_id):
            yield (login := await self.get(known.id, [known.organization_id]))
            await self._store.save(login)

    async def change(self, known: LoginRecord, change: LoginChange) -> SiteLogin:
        async with self._editing(known) as login:
            given = {name: getattr(change, name) for name in change.model_fields_set}
            for name in ("site", "username", "related_origins"):
                if given.get(name) is not None:
                    setattr(login, name, given[name])
            if change.scope or change.project_id:
                login.project_id = _project_for(
                    change.scope or "project", change.project_id or login.project_id
                )
            new = {name: given[name] for name in Values.model_fields if name in given}
            await self.prepare(login, self.values(login).model_copy(update=new))
        return login_view(login)

    async def note_use(self, known: LoginRecord, used: Passkey | None) -> None:
        """A site refuses a passkey whose counter goes back. The guest can add one, but replace none."""
        async with self._editing(known) as login:
            login.last_used_at = now()
            if not used:
                return
            values = self.values(login)
            for passkey in (
                same := [one for one in values.passkeys if one.credential_id == used.credential_id]
            ):
                passkey.sign_count = max(passkey.sign_count, used.sign_count)
            if not same:
                require_room(len(values.passkeys), MAX_PASSKEYS, "passkeys in a login")
                values.passkeys.append(used)
            self._seal(login, values)

    def reveal(self, login: LoginRecord) -> Revealed:
        return Revealed(username=login.username, **dict(self.values(login)))

    async def remove(self, login: LoginRecord) -> None:
        async with self.locked(login.organization_id):
            await self._store.delete(login)
