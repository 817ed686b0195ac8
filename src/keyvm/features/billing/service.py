"""Billing's background loops and usage reports."""

import asyncio
import collections
import contextlib
import json
import time
from dataclasses import dataclass
from datetime import date

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.service import Accounts
from keyvm.features.billing.customers import Customers
from keyvm.features.billing.ledger import Ledger
from keyvm.features.billing.limits import PlanLimits
from keyvm.features.billing.machines import MachineMeter
from keyvm.features.billing.storage import StorageMeter
from keyvm.models.usage import METERS, Customer, Grouping, Meters, UsageReport, UsageRow, UsageSummary
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.monitors.idle import can_suspend
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Supervisor

_MACHINE_SECONDS = 5
_STORAGE_SECONDS = 60
_FULL_COUNT_SECONDS = 3600
_SHARE_OF_TIME = 0.05
_COLUMNS = {
    "day": ["day"],
    "project": ["project_id"],
    "workspace": ["subject_id", "name", "project_id"],
    "label": ["labels"],
}


@dataclass
class Billing:
    store: Store
    accounts: Accounts
    ledger: Ledger
    customers: Customers
    limits: PlanLimits
    machines: MachineMeter
    storage: StorageMeter
    admission: Admission
    lifecycle: Lifecycle

    def __post_init__(self) -> None:
        self._directory = self.accounts.directory
        self._catching_up = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def load(self) -> None:
        """Load the meters and the customers. Call this before the workspaces are reconciled."""
        await self.ledger.load()
        await self.machines.load(self.store)
        await self.storage.load()
        self.customers.load()
        async with self._directory.lock:
            for organization_id in self._directory.organizations:
                await self.customers.fit_seats(organization_id)

    def start(self, supervisor: Supervisor) -> None:
        self.machines.end_lost_gauges()
        supervisor.start("machine meter", self._meter_machines)
        supervisor.start("storage meter", self._meter_storage)

    async def flush(self) -> None:
        await self.machines.count_all()
        await self.ledger.flush()

    async def _meter_machines(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(_MACHINE_SECONDS, took / _SHARE_OF_TIME))
            started = time.monotonic()
            await self.machines.count_all()
            took = time.monotonic() - started
            await self.ledger.flush()
            self.limits.forget_idle()
            with contextlib.suppress(KeyvmError):
                await self._suspend_the_refused()

    async def _suspend_the_refused(self) -> None:
        """Suspend workspaces that their plan refuses, since a command could spend without end."""
        for workspace in list(self.admission.promised):
            record = workspace.record
            if record.purpose != "scratch" and workspace.state == record.desired_state == "running":
                standing = self.customers.standing(
                    self._directory.projects[record.project_id].organization_id
                )
                if not workspace.operations and can_suspend(workspace) and (refusal := standing.refusal()):
                    workspace.notices.add(f"The workspace was suspended for a while. {refusal.message}")
                    await self.lifecycle.suspend(workspace, automatic=True)

    async def _meter_storage(self) -> None:
        full_count_at = 0.0
        while True:
            await asyncio.sleep(_STORAGE_SECONDS)
            with contextlib.suppress(KeyvmError):
                await self.storage.follow_changes()
                if time.monotonic() > full_count_at:
                    full_count_at = time.monotonic() + _FULL_COUNT_SECONDS
                    await self.storage.count_everything()

    async def _catch_up(self, organization_id: str) -> None:
        project_ids = {one.id for one in self._directory.projects_of(organization_id)}
        async with self._catching_up[organization_id]:
            await self.storage.catch_up(project_ids)
            await self.machines.count_all(project_ids)
            await self.ledger.flush()

    def _summary(self, organization_id: str) -> UsageSummary:
        return self.customers.standing(organization_id).summary(
            organization_id, self.storage.stored_bytes(organization_id)
        )

    async def summary(self, organization_id: str) -> UsageSummary:
        await self._catch_up(organization_id)
        return self._summary(organization_id)

    def customer(self, organization_id: str) -> Customer:
        organization = self._directory.organizations[organization_id]
        members = self._directory.members[organization_id]
        return Customer(
            id=organization.id,
            name=organization.name,
            created_at=organization.created_at,
            deleted_at=organization.deleted_at,
            owners=[
                self.accounts.people.by_id[one.person_id].email
                for one in members.values()
                if one.role == "owner"
            ],
            billing=self.customers.standing(organization_id).state,
            usage=self._summary(organization_id),
        )

    async def report(
        self,
        organization_id: str,
        project_id: str | None,
        group_by: Grouping,
        label: str | None,
        days: tuple[date | None, date | None],
    ) -> UsageReport:
        last_day = days[1] or now().date()
        first_day = days[0] or last_day.replace(day=1)
        if (group_by == "label") != (label is not None):
            raise KeyvmError(
                "validation_failed", "label goes with group_by=label.", hint="Give both or neither."
            )
        if first_day > last_day:
            raise KeyvmError("validation_failed", "The first day is after the last.", hint="Swap them.")
        await self._catch_up(organization_id)
        equal = {"organization_id": organization_id} | ({"project_id": project_id} if project_id else {})
        rows: dict[tuple[str | None, str | None], UsageRow] = {}
        total = Meters()
        for found in await self.store.sum_usage(_COLUMNS[group_by], str(first_day), str(last_day), **equal):
            identity = found.get("subject_id") or found.get("project_id")
            name = found.get("day") or found.get("name")
            if group_by == "project":
                name = self._directory.projects[found["project_id"]].name
            elif group_by == "label":
                name = json.loads(found["labels"]).get(label)
            row = rows.setdefault((name, identity), UsageRow(name=name, id=identity))
            if group_by == "workspace":
                row.project = self._directory.projects[found["project_id"]].name
            for sums in (total, row):
                for meter in METERS:
                    setattr(sums, meter, getattr(sums, meter) + found[meter])
        data = sorted(rows.values(), key=lambda row: (row.name is None, row.name or "", row.id or ""))
        return UsageReport(first_day=first_day, last_day=last_day, group_by=group_by, total=total, data=data)
