"""An organization's named sets of variables. Its commands get the active set of each provider."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from keyvm.common.errors import KeyvmError, no_such
from keyvm.models.agent_accounts import AccountChange, AccountRequest, AgentAccount, AgentAccounts
from keyvm.resources.secrets.vault import Vault
from keyvm.store.consent_records import AgentAccountRecord
from keyvm.store.database import Store
from keyvm.store.records import ProjectRecord, WorkspaceRecord, now

StoredAccount = AgentAccountRecord
_MOST_IN_AN_ORGANIZATION = 100
# With the limit on accounts, this keeps a command's environment below what Linux takes.
_MAX_BYTES = 16 << 10


def _view(account: AgentAccountRecord) -> AgentAccount:
    return AgentAccount.model_validate(account, from_attributes=True)


def _require_fit(account: AgentAccountRecord, others: list[AgentAccountRecord]) -> None:
    for other in others:
        if other.label.casefold() == account.label.casefold() and other.provider == account.provider:
            raise KeyvmError(
                "conflict", "An account has this label.", reason="name_taken", hint="Choose another."
            )
        if other.provider != account.provider and (
            both := {*other.variable_names} & {*account.variable_names}
        ):
            raise KeyvmError(
                "conflict",
                f"An account of the provider {other.provider} sets {', '.join(sorted(both))} too.",
                reason="env_collision",
                hint="Give both the same provider, so that only one is active.",
            )


class AgentAccountCatalog:
    def __init__(self, store: Store, vault: Vault, projects: Mapping[str, ProjectRecord]) -> None:
        self._store = store
        self._vault = vault
        self._projects = projects
        # These organizations have no accounts, so their commands need not wait for the database.
        self._have_none: set[str] = set()

    def follow(self, account: AgentAccountRecord) -> None:
        self._have_none.discard(account.organization_id)

    async def _seal(
        self, account: AgentAccountRecord, variables: dict[str, str], by_operator: bool
    ) -> AgentAccountRecord:
        if sum(len(name) + len(value.encode()) for name, value in variables.items()) > _MAX_BYTES:
            message = f"An account's variables may have {_MAX_BYTES >> 10} KiB together."
            raise KeyvmError("validation_failed", message, hint="Keep large values as secrets.")
        sealed = await self._vault.seal(json.dumps(variables), account.id)
        return replace(account, sealed=sealed, variable_names=sorted(variables), is_operators=by_operator)

    async def variables(self, workspace: WorkspaceRecord) -> dict[str, str]:
        """Return the active accounts' variables.

        A variable can run code, so a workspace with host folders gets only those that the operator set.
        """
        owner = self._projects[workspace.project_id].organization_id
        variables: dict[str, str] = {}
        if owner in self._have_none:
            return variables
        if not (active := await self._store.find(AgentAccountRecord, organization_id=owner, active=True)):
            self._have_none.add(owner)
        for account in active:
            if account.is_operators or not workspace.mounts:
                variables |= json.loads(self._vault.open(account.sealed, account.id))
        return variables

    async def listing(self, organization_id: str, provider: str | None = None) -> AgentAccounts:
        found = await self._store.find(AgentAccountRecord, organization_id=organization_id)
        shown = (_view(one) for one in found if provider in (None, one.provider))
        return AgentAccounts(accounts=sorted(shown, key=lambda one: one.provider))

    async def get(self, account_id: str, organization_ids: list[str]) -> AgentAccountRecord:
        account = await self._store.find_one(AgentAccountRecord, id=account_id)
        if not account or account.organization_id not in organization_ids:
            raise no_such("agent account")
        return account

    async def add(self, organization_id: str, request: AccountRequest, *, by_operator: bool) -> AgentAccount:
        """Add an account. A provider's first account is active at once."""
        async with self._store.locked(f"agent accounts {organization_id}"):
            others = await self._store.find(AgentAccountRecord, organization_id=organization_id)
            if len(others) >= _MOST_IN_AN_ORGANIZATION:
                message = f"An organization may have {_MOST_IN_AN_ORGANIZATION} agent accounts."
                raise KeyvmError("conflict", message, reason="limit_reached", hint="Remove one.")
            account = AgentAccountRecord(
                organization_id=organization_id,
                provider=request.provider,
                label=request.label,
                active=all(other.provider != request.provider for other in others),
            )
            account = await self._seal(account, request.variables, by_operator)
            _require_fit(account, others)
            await self._store.save(account)
            self.follow(account)
        return _view(account)

    @contextlib.asynccontextmanager
    async def _among_others(
        self, known: AgentAccountRecord
    ) -> AsyncIterator[tuple[AgentAccountRecord, list[AgentAccountRecord]]]:
        async with self._store.locked(f"agent accounts {known.organization_id}"):
            found = await self._store.find(AgentAccountRecord, organization_id=known.organization_id)
            account = await self.get(known.id, [known.organization_id])
            yield account, [other for other in found if other.id != known.id]

    async def change(
        self, known: AgentAccountRecord, change: AccountChange, *, by_operator: bool
    ) -> AgentAccount:
        async with self._among_others(known) as (account, others):
            account = replace(account, label=change.label or account.label, updated_at=now())
            if change.variables:
                account = await self._seal(account, change.variables, by_operator)
            _require_fit(account, others)
            await self._store.save(account)
        return _view(account)

    async def activate(self, known: AgentAccountRecord) -> None:
        async with self._among_others(known) as (account, others):
            rivals = [account, *(other for other in others if other.provider == account.provider)]
            await self._store.save(*(replace(rival, active=rival is account) for rival in rivals))

    async def remove(self, known: AgentAccountRecord) -> None:
        async with self._among_others(known) as (account, others):
            if account.active and any(other.provider == account.provider for other in others):
                hint = "Make another one active first."
                raise KeyvmError("conflict", "This account is active.", reason="account_active", hint=hint)
            await self._store.delete(account)
