"""Usage by day. It is stored together with the gauges that it was read from, so none is counted twice."""

import collections
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.directory import Directory
from keyvm.models.usage import METERS, Meters
from keyvm.store.database import Store
from keyvm.store.records import Record, now
from keyvm.store.team_records import SubjectRecord, UsageRecord
from keyvm.workspaces.controller import WorkspaceController

GIB = 1 << 30
HOUR = 3600


def month_of(moment: datetime) -> tuple[datetime, datetime]:
    start = datetime(moment.year, moment.month, 1, tzinfo=UTC)
    return start, (start + timedelta(days=31)).replace(day=1)


def shares_by_day(start: datetime, end: datetime) -> Iterator[tuple[date, float]]:
    if end <= start:
        yield end.date(), 1
    at = start
    while at < end:
        until = min(end, datetime.combine(at.date() + timedelta(days=1), time(), UTC))
        yield at.date(), (until - at) / (end - start)
        at = until


class Ledger:
    def __init__(self, store: Store, directory: Directory) -> None:
        self._store = store
        self._directory = directory
        # These are keyed by organization and month, and include usage that is not stored yet.
        self._totals = collections.defaultdict[tuple[str, str], Meters](Meters)
        self._unstored: dict[str, UsageRecord] = {}
        self._gauges: dict[tuple[type, str], tuple[Record, bool]] = {}

    async def load(self) -> None:
        month = f"{now():%Y-%m}"
        for row in await self._store.sum_usage(["organization_id"], f"{month}-01", f"{month}-31"):
            self._totals[row["organization_id"], month] = Meters(**row)

    def this_month(self, organization_id: str) -> Meters:
        return self._totals[organization_id, f"{now():%Y-%m}"]

    def subject(self, project_id: str, subject_id: str, name: str, labels: dict[str, str]) -> SubjectRecord:
        organization_id = self._directory.projects[project_id].organization_id
        return SubjectRecord(
            id=subject_id,
            organization_id=organization_id,
            project_id=project_id,
            subject_id=subject_id,
            name=name,
            labels=labels,
        )

    def subject_of(self, workspace: WorkspaceController) -> SubjectRecord:
        """Return what the workspace's usage is charged to. Scratch machines count for their user."""
        record = workspace.principal.record
        if record.purpose == "scratch":
            return self.subject(record.project_id, record.project_id, "sf:builds", {})
        return self.subject(record.project_id, record.id, record.key, record.labels)

    def add(self, subject: SubjectRecord, start: datetime, end: datetime, amounts: Meters) -> None:
        about = {
            name: getattr(subject, name)
            for name in ("organization_id", "project_id", "subject_id", "name", "labels")
        }
        for day, share in shares_by_day(start, end):
            identity = json.dumps([str(day), subject.subject_id, subject.labels], sort_keys=True)
            parts = {name: amount * share for name, amount in amounts}
            if any(parts.values()):
                row = UsageRecord(
                    id=hashlib.sha256(identity.encode()).hexdigest()[:32], day=str(day), **about, **parts
                )
                self._keep(row)
                month = subject.organization_id, f"{day:%Y-%m}"
                self._totals[month] = Meters(**_sums(self._totals[month], row))

    def _keep(self, row: UsageRecord) -> None:
        kept = self._unstored.get(row.id)
        self._unstored[row.id] = replace(kept, **_sums(kept, row)) if kept else row

    def note_gauge(self, gauge: Record, *, is_over: bool = False) -> None:
        self._gauges[type(gauge), gauge.id] = gauge, is_over

    async def flush(self) -> None:
        """Store the gathered usage and gauges. If the store fails, keep them for the next flush."""
        rows, self._unstored = self._unstored, {}
        gauges, self._gauges = self._gauges, {}
        if not rows and not gauges:
            return
        kept, over = (
            [gauge for gauge, is_over in gauges.values() if is_over is wanted] for wanted in (False, True)
        )
        try:
            await self._store.save_tallies([*rows.values(), *kept], over)
        except KeyvmError:
            self._gauges = gauges | self._gauges
            for row in rows.values():
                self._keep(row)


def _sums(total: Meters | UsageRecord, row: UsageRecord) -> dict[str, Any]:
    return {name: getattr(total, name) + getattr(row, name) for name in METERS}
