"""Every node has accounts, secrets, templates, volumes and ports in memory, and follows others' changes."""

import asyncio
import contextlib

import sqlalchemy as sa

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.postgres import SharedRecordsStored, adapter_of
from keyvm.server.cluster.database.tables import changes
from keyvm.server.cluster.network.peers import Frame, Line
from keyvm.server.cluster.parts import Parts
from keyvm.store import consent_records, records, team_records

_KIND = "catch_up"
# A node that misses the message catches up within a heartbeat, or loses its lease.
_TELL_SECONDS = 1


class Replicator:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._serial = 0
        self._lock = asyncio.Lock()

    async def mark(self) -> None:
        """Note the newest change. Call this before loading any record, so that none is missed."""
        newest = sa.select(sa.func.coalesce(sa.func.max(changes.c.serial), 0).label("serial"))
        self._serial = (await self._parts.store.rows(newest))[0]["serial"]

    def begin(self) -> None:
        self._parts.peers.route(_KIND, self._answer)
        self._parts.events.subscribe(SharedRecordsStored, lambda _: self._tell_others())

    async def _tell_others(self) -> None:
        others = self._parts.members.nodes.keys() - {self._parts.me}
        await asyncio.gather(*(self._parts.peers.ask(one, _KIND, _TELL_SECONDS) for one in others))

    async def _answer(self, _: Frame, line: Line) -> None:
        with contextlib.suppress(KeyvmError):
            await self.catch_up()
        await line.send({})

    async def catch_up(self) -> None:
        async with self._lock:
            newer = changes.select().where(changes.c.serial > self._serial).order_by(changes.c.serial)
            for row in await self._parts.store.rows(newer):
                if row["node"] != self._parts.me:
                    await self._apply(adapter_of(row["kind"]).validate_json(row["record"]), row["is_gone"])
                self._serial = row["serial"]

    async def _apply(self, record: records.Record, is_gone: bool) -> None:
        services = self._parts.services
        workspaces = self._parts.workspaces
        match record:
            case records.OrganizationRecord():
                services.accounts.directory.follow(record, is_gone)
                services.billing.customers.follow(record)
            case records.ProjectRecord():
                services.accounts.directory.follow(record, is_gone)
                await workspaces.egress.on_ceiling_change(record.id)
            case team_records.MemberRecord():
                services.accounts.follow_member(record, is_gone)
            case team_records.PersonRecord():
                services.accounts.people.keep(record)
            case team_records.SessionRecord():
                services.accounts.sessions.follow(record, is_gone)
            case records.ApiKeyRecord():
                services.accounts.keys.follow(record)
            case records.SecretRecord():
                workspaces.secrets.follow(record)
            case consent_records.AgentAccountRecord():
                services.consent.agent_accounts.follow(record)
            case records.PortRecord():
                services.exposures.follow(record, is_gone)
            case records.VolumeRecord():
                workspaces.volumes.by_id[record.id] = record
                if record.id in self._parts.volumes:
                    self._parts.tasks.spawn(workspaces.volumes.measure(record.id))
            case records.TemplateVersionRecord() if is_gone:
                workspaces.catalog.by_id.pop(record.id, None)
            case records.TemplateRecord() | records.TemplateVersionRecord():
                await workspaces.catalog.load()
