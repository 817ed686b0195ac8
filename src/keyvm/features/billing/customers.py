"""Each organization's plan, state and seats."""

import dataclasses

from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.common.events import Events
from keyvm.features.accounts.directory import WORKERS, MembersChanged
from keyvm.features.accounts.service import Accounts
from keyvm.features.billing.ledger import Ledger
from keyvm.features.billing.plans import UNLIMITED, Plans, SeatTerms
from keyvm.features.billing.standing import Standing
from keyvm.models.usage import BillingChange, BillingState, SeatAssignment, Seats, SpendPolicyRequest
from keyvm.store.records import OrganizationRecord, now
from keyvm.store.team_records import MemberRecord

_NEW = BillingState()


def _conflict(message: str, reason: str, hint: str) -> KeyvmError:
    return KeyvmError("conflict", message, reason=reason, hint=hint)


class Customers:
    def __init__(self, accounts: Accounts, ledger: Ledger, plans: Plans, events: Events) -> None:
        self._accounts = accounts
        self._directory = accounts.directory
        self._ledger = ledger
        self._plans = plans
        self._states: dict[str, BillingState] = {}
        events.subscribe(MembersChanged, lambda event: self.fit_seats(event.organization_id))

    def load(self) -> None:
        for organization in self._directory.organizations.values():
            if organization.billing:
                self._states[organization.id] = BillingState.model_validate(organization.billing)
                if (key := self.standing(organization.id).plan_key) not in self._plans.plans:
                    message = (
                        f"The organization {organization.id} has the plan {key!r}, which plans.toml lacks."
                    )
                    raise invalid_setting(message, "Put it back until the organization has another.")

    def follow(self, organization: OrganizationRecord) -> None:
        if organization.billing:
            self._states[organization.id] = BillingState.model_validate(organization.billing)

    def standing(self, organization_id: str) -> Standing:
        is_operators = organization_id == self._directory.operators_project.organization_id
        state = self._states.get(organization_id) or _NEW
        default = UNLIMITED if is_operators else self._plans.default
        return Standing(self._plans, default, state, self._ledger.this_month(organization_id), now())

    async def _change(self, organization_id: str, **changes: object) -> None:
        """Store changes to the billing state. The directory's lock must be held."""
        state = self.standing(organization_id).state.model_copy(update=changes)
        record = self._directory.organizations[organization_id]
        await self._directory.save(dataclasses.replace(record, billing=state.model_dump(mode="json")))
        self._states[organization_id] = state
        await self.fit_seats(organization_id)

    async def set_billing(self, organization_id: str, change: BillingChange) -> None:
        for key in (change.plan, change.trial and change.trial.plan):
            if key is not None and key not in self._plans.plans:
                hint = f"Choose from: {', '.join(self._plans.plans)}."
                raise KeyvmError(
                    "validation_failed", f"There is no plan {key!r}.", reason="unknown_plan", hint=hint
                )
        async with self._directory.lock:
            await self._change(
                organization_id, **{name: getattr(change, name) for name in change.model_fields_set}
            )

    async def set_spend_policy(self, organization_id: str, request: SpendPolicyRequest) -> None:
        async with self._directory.lock:
            standing = self.standing(organization_id)
            changes = request.model_dump(exclude_unset=True)
            wanted = standing.state.model_copy(update=changes)
            current = standing.spend_cap
            if wanted.overage_enabled and current.overage_state == "unavailable":
                raise _conflict(
                    "The plan has no overage.", "overage_unavailable", "Ask the operator for another plan."
                )
            least = current.charges_minor
            most = current.spend_cap_max_minor
            cap = wanted.spend_cap_minor
            if cap is None and (wanted.overage_enabled or least):
                raise KeyvmError(
                    "validation_failed",
                    "Overage needs a cap.",
                    reason="spend_cap_required",
                    hint="Give spend_cap_minor.",
                )
            if cap is not None and (cap < least or (most is not None and cap > most)):
                hint = f"Give at least {least}{'' if most is None else f' and at most {most}'} cents."
                raise KeyvmError(
                    "validation_failed",
                    "The cap is out of range.",
                    reason="spend_cap_out_of_range",
                    hint=hint,
                )
            await self._change(organization_id, **changes, charged_minor={standing.month: least})

    def _seated(self, organization_id: str) -> list[MemberRecord]:
        """Return the members who have a seat, in the order in which they got it."""
        members = (one for one in self._directory.members[organization_id].values() if one.seated_at)
        return sorted(members, key=lambda one: one.seated_at or now())

    def seats(self, organization_id: str) -> Seats:
        standing = self.standing(organization_id)
        people = self._accounts.people.by_id
        terms = standing.plan.seats
        seated = self._seated(organization_id)[: standing.seats]
        return Seats(
            plan_per_seat=bool(terms),
            plan_key=standing.plan_key,
            seat_plan_key=standing.plan_key if terms else None,
            min_seats=terms.min if terms else 0,
            purchased=standing.seats,
            assigned=len(seated),
            available=standing.seats - len(seated),
            price_usd_per_seat=terms.price_usd if terms else None,
            assignments=[
                SeatAssignment(
                    user_id=one.person_id,
                    email=people[one.person_id].email,
                    assigned_at=one.seated_at or now(),
                )
                for one in seated
            ],
            auto_assign=standing.state.auto_assign,
        )

    def require_seat(self, member: MemberRecord) -> None:
        if not member.seated_at and self.standing(member.organization_id).plan.seats:
            hint = "Ask an owner, an admin or a billing member for one."
            raise KeyvmError("entitlement_required", "You have no seat.", reason="seat_required", hint=hint)

    async def fit_seats(self, organization_id: str) -> None:
        """Take back seats that are not paid for, and assign free ones. Hold the directory's lock."""
        standing = self.standing(organization_id)
        seated = self._seated(organization_id)
        waiting = [
            one
            for one in self._directory.members[organization_id].values()
            if one.role in WORKERS and not one.seated_at
        ]
        free = max(0, standing.seats - len(seated)) if standing.state.auto_assign else 0
        for member in seated[standing.seats :] if standing.plan.seats else ():
            await self._accounts.unseat(member)
        if given := [dataclasses.replace(member, seated_at=now()) for member in waiting[:free]]:
            await self._directory.save(*given)

    def _require_seat_plan(self, organization_id: str) -> SeatTerms:
        if terms := self.standing(organization_id).plan.seats:
            return terms
        raise _conflict("The plan has no seats.", "no_seat_plan", "Every member can work already.")

    async def buy_seats(self, organization_id: str, quantity: int) -> None:
        async with self._directory.lock:
            terms = self._require_seat_plan(organization_id)
            if not terms.min <= quantity <= terms.max:
                raise KeyvmError(
                    "validation_failed",
                    "That is out of the plan's range.",
                    hint=f"Give {terms.min} to {terms.max}.",
                )
            if quantity < len(self._seated(organization_id)):
                raise _conflict("More seats than that are assigned.", "seats_in_use", "Take some back first.")
            await self._change(organization_id, seats=quantity)

    async def set_auto_assign(self, organization_id: str, enabled: bool) -> None:
        async with self._directory.lock:
            await self._change(organization_id, auto_assign=enabled)

    async def assign(self, organization_id: str, person_id: str) -> None:
        async with self._directory.lock:
            member = self._directory.member(organization_id, person_id, "member")
            self._require_seat_plan(organization_id)
            if member.role not in WORKERS:
                raise _conflict(
                    "A billing member needs no seat.", "role_without_seat", "Give them another role first."
                )
            if not member.seated_at:
                if not self.seats(organization_id).available:
                    raise _conflict(
                        "Every seat is assigned.", "no_seats_available", "Add a seat, or take one back."
                    )
                await self._directory.save(dataclasses.replace(member, seated_at=now()))

    async def unassign(self, organization_id: str, person_id: str) -> None:
        async with self._directory.lock:
            if (member := self._directory.member(organization_id, person_id, "member")).seated_at:
                await self._accounts.unseat(member)
