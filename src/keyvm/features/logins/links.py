"""Single-use links to the page where a person types a login in. The store has only their hashes."""

import secrets
from datetime import timedelta

from keyvm.features.accounts.credentials import dead_link, digest
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.features.approvals.requests import Asker, Requests
from keyvm.features.logins.catalog import Logins, login_view
from keyvm.models.logins import EntryRequest, EntrySubmission, SiteLogin
from keyvm.models.teams import Link
from keyvm.store.consent_records import LoginLinkRecord
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import PersonRecord

_OF_A_PROJECT = Rate(60, 3600)
_KEPT = timedelta(days=1)


class LoginLinks:
    def __init__(self, store: Store, logins: Logins, requests: Requests, throttle: Throttle) -> None:
        self._store = store
        self._logins = logins
        self._requests = requests
        self._throttle = throttle

    async def issue(self, asker: Asker, request: EntryRequest, origin: str) -> Link:
        self._throttle.admit("links", (("login links", asker.project_id), _OF_A_PROJECT))
        token = f"kve_{secrets.token_urlsafe(32)}"
        link = LoginLinkRecord(
            id=digest(token),
            organization_id=asker.organization_id,
            project_id=asker.project_id,
            requested_by=asker.name,
            site=request.site,
            username=request.username,
            expires_at=now() + timedelta(seconds=request.ttl_seconds),
        )
        await self._store.forget(LoginLinkRecord, now() - _KEPT)
        await self._store.save(link)
        return Link(url=f"{origin}/console/save-login#token={token}", expires_at=link.expires_at)

    async def find(self, token: str, organization_ids: list[str]) -> LoginLinkRecord:
        """Find the link. The agent has it too, so it opens only for a member of the organization."""
        found = await self._store.unexpired(LoginLinkRecord, id=digest(token))
        if not found or found[0].organization_id not in organization_ids:
            raise dead_link()
        return found[0]

    async def redeem(self, organization_id: str, person: PersonRecord, given: EntrySubmission) -> SiteLogin:
        async with self._logins.locked(organization_id):
            link = await self.find(given.token, [organization_id])
            login = await self._logins.prepare_asked(person, link.site, link, given.credential)
            await self._store.save(login, deleting=[link])
        await self._requests.withdraw_requests_for(login)
        return login_view(login)
