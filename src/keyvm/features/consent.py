"""The services for approvals, saved logins and agent accounts, wired together."""

from keyvm.features.accounts.service import Accounts
from keyvm.features.approvals.policies import Policies
from keyvm.features.approvals.requests import Requests
from keyvm.features.logins.autofill import Autofill
from keyvm.features.logins.catalog import Logins
from keyvm.features.logins.departures import Departures
from keyvm.features.logins.links import LoginLinks
from keyvm.models.approvals import Answer, Answered
from keyvm.models.logins import Credential
from keyvm.resources.secrets.agent_accounts import AgentAccountCatalog
from keyvm.resources.secrets.vault import Vault
from keyvm.store.consent_records import LoginRecord, RequestRecord
from keyvm.store.database import Store
from keyvm.store.team_records import PersonRecord
from keyvm.workspaces.desktop.browser import Browser


class Consent:
    def __init__(
        self,
        store: Store,
        vault: Vault,
        accounts: Accounts,
        agent_accounts: AgentAccountCatalog,
        browser: Browser,
    ) -> None:
        self.policies = Policies(store, accounts.directory)
        self.requests = requests = Requests(store, self.policies, accounts.throttle)
        self.logins = logins = Logins(store, vault, accounts.directory, self.policies, requests)
        self.links = LoginLinks(store, logins, requests, accounts.throttle)
        self.autofill = Autofill(logins, requests, browser)
        self.departures = Departures(accounts, logins)
        self.agent_accounts = agent_accounts

    async def features(self, organization_id: str) -> list[str]:
        is_in_use = {
            "approvals": await self.policies.is_in_use(organization_id),
            "logins": await self.logins.is_in_use(organization_id),
            "agent_accounts": (await self.agent_accounts.listing(organization_id)).accounts,
        }
        return [name for name, holds in is_in_use.items() if holds]

    async def answer(self, asked: RequestRecord, person: PersonRecord, answer: Answer) -> Answered:
        saved: list[LoginRecord] = []

        async def draft_login(request: RequestRecord, credential: Credential) -> LoginRecord:
            saved.append(await self.logins.prepare_asked(person, request.subject or "", request, credential))
            return saved[0]

        async with self.logins.locked(asked.organization_id):
            reply = await self.requests.answer(
                asked.organization_id, asked.id, person.email, answer, draft_login
            )
        for login in saved:
            await self.requests.withdraw_requests_for(login)
        return reply
