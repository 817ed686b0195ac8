"""Where an organization stands against its plan. It does no I/O."""

import math
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property

from keyvm.common.errors import KeyvmError
from keyvm.features.billing.ledger import month_of
from keyvm.features.billing.plans import Plan, Plans
from keyvm.models.usage import Allowance, BillingState, Meters, OverageLine, SpendCap, UsageSummary

_NEAR = 0.8
_PAYER = "An owner or billing member can"
_WAYS_ON = {
    "allowance_used": ("An allowance of the plan is used up.", f"{_PAYER} turn on overage"),
    "overage_paused": ("An allowance is used up, and a payment is past due.", f"{_PAYER} settle the payment"),
    "spend_cap_reached": ("The spend cap is reached.", f"{_PAYER} raise the cap"),
}


@dataclass(frozen=True)
class Standing:
    plans: Plans
    default_plan: str
    state: BillingState
    used: Meters
    at: datetime

    @property
    def plan_key(self) -> str:
        trial = self.state.trial
        return self.state.plan or (trial.plan if trial else self.default_plan)

    @property
    def plan(self) -> Plan:
        return self.plans.plans[self.plan_key]

    @property
    def month(self) -> str:
        return f"{self.at:%Y-%m}"

    @property
    def seats(self) -> int:
        return max(self.plan.seats.min, self.state.seats) if self.plan.seats else 0

    @property
    def card_required(self) -> bool:
        return self.plan.card_required if self.state.card_required is None else self.state.card_required

    @property
    def trial_ends_at(self) -> datetime | None:
        return self.state.trial.ends_at if self.state.trial and not self.state.plan else None

    @cached_property
    def _included(self) -> dict[str, float]:
        return {meter: amount * (self.seats or 1) for meter, amount in self.plan.allowances.items()}

    @cached_property
    def _past(self) -> dict[str, float]:
        """Return, for each allowance that is used up, by how much it has been exceeded."""
        beyond = {meter: getattr(self.used, meter) - included for meter, included in self._included.items()}
        return {meter: units for meter, units in beyond.items() if units >= 0}

    @cached_property
    def spend_cap(self) -> SpendCap:
        cap = self.state.spend_cap_minor
        most = self.plan.max_spend_cap_usd
        most_minor = None if most is None else round(most * 100)
        cap = cap if cap is None or most_minor is None else min(cap, most_minor)
        most_charged = (
            (cap or 0) if self.state.overage_enabled else self.state.charged_minor.get(self.month, 0)
        )
        lines = []
        left = most_charged
        for meter, units in self._past.items():
            if meter in self.plan.overage_usd and most_charged:
                # Work stops a moment after the cap, and that moment is not charged.
                charges = min(left, math.floor(units * self.plan.overage_usd[meter] * 100))
                lines.append(OverageLine(meter=meter, units=units, charges_minor=charges))
                left -= charges
        view = SpendCap(
            overage_state="paused" if self.state.payment_past_due else "on",
            spend_cap_minor=cap,
            spend_cap_max_minor=most_minor,
            charges_minor=most_charged - left,
            lines=lines,
            projected_cap_date=None,
        )
        if not self.plan.overage_usd or not self.state.overage_enabled:
            view.overage_state = "off" if self.plan.overage_usd else "unavailable"
        else:
            view.projected_cap_date = self._day_of_cap(cap or 0)
        return view

    def _day_of_cap(self, cap: int) -> date | None:
        """Return the day on which the cap is reached at this month's pace so far, if any."""
        start, end = month_of(self.at)
        elapsed = max(self.at - start, timedelta(hours=1))
        for number in range(self.at.day, (end - start).days + 1):
            factor = timedelta(days=number) / elapsed
            past = {
                meter: getattr(self.used, meter) * factor - self._included[meter]
                for meter in self.plan.overage_usd
            }
            if (
                0
                < sum(max(0, units) * self.plan.overage_usd[meter] * 100 for meter, units in past.items())
                >= cap
            ):
                return start.date().replace(day=number)
        return None

    @cached_property
    def exhausted_reason(self) -> str | None:
        if not self._past:
            return None
        cap = self.spend_cap
        if cap.overage_state in ("off", "unavailable") or self._past.keys() - self.plan.overage_usd.keys():
            return "allowance_used"
        if cap.overage_state == "paused":
            return "overage_paused"
        return "spend_cap_reached" if cap.charges_minor >= (cap.spend_cap_minor or 0) else None

    @property
    def add_card_url(self) -> str | None:
        return self.state.add_card_url or self.plans.add_card_url

    def refusal(self) -> KeyvmError | None:
        """Return the reason why the organization may not use compute, or None if it may."""
        if self.card_required:
            where = f"at {self.add_card_url}" if self.add_card_url else "with the operator"
            hint = f"Ask the user to save one {where}, then call again."
            message = "The organization needs a card on file."
            return KeyvmError(
                "card_required", message, hint=hint, details={"add_card_url": self.add_card_url}
            )
        if self.trial_ends_at and self.trial_ends_at <= self.at:
            hint = "Ask the operator for a plan. Workspaces and their files are kept."
            return KeyvmError("entitlement_required", "The trial has ended.", reason="trial_ended", hint=hint)
        if reason := self.exhausted_reason:
            message, way = _WAYS_ON[reason]
            if self.spend_cap.overage_state == "unavailable":
                way = "Wait for the next month, or ask this server's operator for another plan"
            hint = f"{way}. Trying again does not help."
            details = {"spend_cap": self.spend_cap.model_dump(mode="json")}
            return KeyvmError("allowance_exhausted", message, reason=reason, hint=hint, details=details)
        return None

    def _allowance(self, meter: str, included: float) -> Allowance:
        view = Allowance(meter=meter, included=included, used=getattr(self.used, meter), cap_state="ok")
        if meter in self._past:
            view.cap_state = "reached" if self.exhausted_reason else "overage"
        elif view.used >= included * _NEAR:
            view.cap_state = "near"
        return view

    def summary(self, organization_id: str, stored_bytes: int) -> UsageSummary:
        start, end = month_of(self.at)
        return UsageSummary(
            organization_id=organization_id,
            plan_key=self.plan_key,
            period_start=start,
            period_end=end,
            meters=self.used,
            stored_bytes=stored_bytes,
            allowances=[self._allowance(*one) for one in self._included.items()],
            allowance_exhausted=bool(self.exhausted_reason),
            exhausted_reason=self.exhausted_reason,
            spend_cap=self.spend_cap,
            concurrent_workspaces=self.plan.concurrent_workspaces,
            card_required=self.card_required,
            add_card_url=self.add_card_url,
            trial_ends_at=self.trial_ends_at,
        )
