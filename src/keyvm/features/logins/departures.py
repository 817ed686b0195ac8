"""Removing a member or changing their role, and what becomes of their keys and saved logins."""

from collections.abc import Collection
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.directory import MANAGERS, WORKERS, Membership, require_role
from keyvm.features.accounts.keys import key_view
from keyvm.features.accounts.service import Accounts
from keyvm.features.logins.catalog import Logins, login_view
from keyvm.models.logins import MemberCredentials
from keyvm.models.teams import Role
from keyvm.store.records import now


def _cannot_take_over(message: str, hint: str) -> KeyvmError:
    return KeyvmError(
        "validation_failed", message, reason="invalid_take_over", hint=hint, details={"field": "take_over"}
    )


class Departures:
    def __init__(self, accounts: Accounts, logins: Logins) -> None:
        self._accounts = accounts
        self._directory = accounts.directory
        self._logins = logins

    async def credentials_of(self, member: Membership) -> MemberCredentials:
        return MemberCredentials(
            api_keys=list(map(key_view, self._accounts.keys.made_by(member))),
            logins=list(map(login_view, await self._logins.owned_by(member))),
        )

    async def change_role(
        self, actor: Membership, person_id: str, role: Role | None, take_over: Collection[str]
    ) -> None:
        """Give the person this role, or with None remove them.

        Someone who can no longer work in the projects loses their keys and logins in the same transaction,
        except for those whose ids are in `take_over`, which pass to the actor.
        """
        organization_id = actor.organization_id
        async with self._directory.lock, self._logins.locked(organization_id):
            member = self._directory.require_may_change(actor, person_id, role)
            if role not in WORKERS:
                await self._depart(actor, member, role, take_over)
            elif take_over:
                raise _cannot_take_over("This role keeps its keys and logins.", "Leave take_over out.")
            else:
                await self._directory.save(replace(member, role=role))
            await self._directory.note_members_changed(organization_id)

    async def _depart(
        self, actor: Membership, member: Membership, role: Role | None, take_over: Collection[str]
    ) -> None:
        keys = self._accounts.keys.made_by(member)
        logins = await self._logins.owned_by(member)
        if take_over:
            require_role(actor, MANAGERS)
            if actor.person_id == member.person_id:
                raise _cannot_take_over(
                    "You cannot take over from yourself.", "Ask another admin to do this."
                )
        # A connector's tokens are in the person's own client, where nobody else could use them.
        offered = {one.id for one in keys if not one.oauth_client_id} | {one.id for one in logins}
        if unknown := sorted({*take_over} - offered):
            message = f"{unknown[0]} is no key or login of theirs that can be taken over."
            raise _cannot_take_over(message, "List their credentials. An MCP connector always ends.")

        keys = [
            replace(one, created_by=actor.person_id)
            if one.id in take_over
            else replace(one, revoked_at=now())
            for one in keys
        ]
        kept = [
            replace(one, owner_id=actor.person_id, is_taken_over=True)
            for one in logins
            if one.id in take_over
        ]
        ended = [one for one in logins if one.id not in take_over]
        email = self._accounts.people.by_id[actor.person_id].email
        async with self._logins.deletion(member.organization_id, email, ended) as approvals:
            changed = [*keys, *kept, *approvals]
            if role:
                await self._directory.save(
                    replace(member, role=role, seated_at=None), *changed, deleting=ended
                )
            else:
                await self._directory.save(*changed, deleting=[member, *ended])
            for key in keys:
                self._accounts.keys.follow(key)
            self._accounts.cut_streams(member)
