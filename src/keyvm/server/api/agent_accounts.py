"""Routes for agent accounts. A key lists them; the rest takes an owner or an admin."""

from fastapi import APIRouter, Request

from keyvm.features.accounts.directory import MANAGERS
from keyvm.models.agent_accounts import AccountChange, AccountRequest, Activation, AgentAccount, AgentAccounts
from keyvm.resources.secrets.agent_accounts import StoredAccount
from keyvm.server.api.account import Account, Personal
from keyvm.server.api.context import IdempotencyKey, services_of
from keyvm.server.api.reach import Reader, organizations_of, reach_of_person

router = APIRouter(prefix="/v1/agent-accounts", tags=["agent accounts"])


async def _managed(account: Account, agent_account_id: str) -> StoredAccount:
    found = await account.services.consent.agent_accounts.get(agent_account_id, organizations_of(account))
    account.trail.target(found.id, found.label)
    account.member(found.organization_id, MANAGERS)
    return found


@router.get("")
async def list_agent_accounts(reach: Reader, request: Request, provider: str | None = None) -> AgentAccounts:
    return await services_of(request).consent.agent_accounts.listing(reach.organization_id, provider)


@router.post("", status_code=201)
async def add_agent_account(
    body: AccountRequest, account: Personal, idempotency_key: IdempotencyKey = None
) -> AgentAccount:
    reach = reach_of_person(account, body.organization_id, None, MANAGERS)
    catalog = account.services.consent.agent_accounts
    account.trail.target(None, body.label)
    return await account.once(
        idempotency_key,
        lambda: catalog.add(reach.organization_id, body, by_operator=account.person.is_operator),
    )


@router.patch("/{agent_account_id}")
async def change_agent_account(agent_account_id: str, body: AccountChange, account: Personal) -> AgentAccount:
    return await account.services.consent.agent_accounts.change(
        await _managed(account, agent_account_id), body, by_operator=account.person.is_operator
    )


@router.post("/{agent_account_id}/activate")
async def activate_agent_account(
    agent_account_id: str, account: Personal, _: Activation | None = None
) -> AgentAccounts:
    """Use this account in the organization's commands and terminals that start from now on."""
    chosen = await _managed(account, agent_account_id)
    catalog = account.services.consent.agent_accounts
    await catalog.activate(chosen)
    return await catalog.listing(chosen.organization_id)


@router.delete("/{agent_account_id}", status_code=204)
async def remove_agent_account(agent_account_id: str, account: Personal) -> None:
    await account.services.consent.agent_accounts.remove(await _managed(account, agent_account_id))
