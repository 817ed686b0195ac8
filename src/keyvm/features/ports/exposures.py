"""Which ports are exposed, at which URL, and making the credentials for them."""

import asyncio
import base64
import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.features.accounts.credentials import digest
from keyvm.features.accounts.service import Accounts
from keyvm.features.ports import passes
from keyvm.features.ports.passes import Pass, checked_origins
from keyvm.models.ports import MAX_PORTS, Callback, CallbackInfo, LinkRequest, Port, PortLink, PortToken
from keyvm.store.database import Store
from keyvm.store.records import PortRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import Deleted, WorkspaceEvent

RESERVED_PATH = "/__shardflux/"
LINK_PATH = RESERVED_PATH + "auth"
CALLBACK_PATH = RESERVED_PATH + "callback/"


def _not_exposed(port: int) -> KeyvmError:
    message = f"Port {port} is not exposed."
    return KeyvmError(
        "not_found", message, reason="port_not_exposed", hint="Expose it first.", details={"port": port}
    )


@dataclass(frozen=True)
class PortExposed(WorkspaceEvent):
    port: int


class PortUnexposed(PortExposed):
    pass


@dataclass
class Exposure:
    record: PortRecord
    url: str
    accounts: Accounts
    # These tasks serve the connections that are using the port.
    visits: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def label(self) -> str:
        return f"{self.record.port}-{self.record.handle}"

    def honours(self, issuer: str | None) -> bool:
        """Tell whether this issuer's credentials still work. Those of earlier releases have none."""
        return not issuer or self.accounts.is_valid_issuer(issuer)

    def verify(self, text: str, kind: passes.Kind) -> Pass | None:
        found = passes.verify(self.record.secret, text, kind)
        return found if found and self.honours(found.issuer) else None

    @contextlib.contextmanager
    def visit(self, task: asyncio.Task[Any], issuer: str | None) -> Iterator[None]:
        """Cancel the task if the port is closed, or the issuer's credentials end, during the block."""
        self.visits.add(task)
        try:
            with self.accounts.streams.holding(issuer or "", task.cancel):
                yield
        finally:
            self.visits.discard(task)

    def view(self, newly_exposed: bool = False) -> Port:
        record = self.record
        callback = CallbackInfo(created_at=record.callback_created_at) if record.callback_created_at else None
        return Port(
            port=record.port,
            url=self.url,
            created_at=record.created_at,
            callback=callback if self.honours(record.callback_issuer) else None,
            newly_exposed=newly_exposed,
        )

    def token(self, ttl_seconds: int, issuer: str) -> PortToken:
        expires_at = now().replace(microsecond=0) + timedelta(seconds=ttl_seconds)
        token = Pass(kind="token", expires=int(expires_at.timestamp()), issuer=issuer).sign(
            self.record.secret
        )
        return PortToken(token=token, url=self.url, expires_at=expires_at)

    def link(self, request: LinkRequest, issuer: str) -> PortLink:
        expires_at = now().replace(microsecond=0) + timedelta(seconds=request.ttl_seconds)
        origins = checked_origins(request.embed.origins) if request.embed else []
        link = Pass(
            kind="link",
            expires=int(expires_at.timestamp()),
            path=request.path,
            origins=origins,
            issuer=issuer,
        )
        return PortLink(
            url=f"{self.url}{LINK_PATH}?token={link.sign(self.record.secret)}", expires_at=expires_at
        )


class Exposures:
    def __init__(self, store: Store, accounts: Accounts, events: Events, url_pattern: str) -> None:
        """`url_pattern` has `{}` in place of the first label of the host's name."""
        self._events = events
        self._store = store
        self._accounts = accounts
        self._url_pattern = url_pattern
        self._by_label: dict[str, Exposure] = {}
        self._by_workspace: dict[str, dict[int, Exposure]] = {}
        events.subscribe(Deleted, lambda event: self.close_all(event.workspace))

    async def load(self) -> None:
        for record in await self._store.find(PortRecord):
            self._add(record)

    def _add(self, record: PortRecord) -> Exposure:
        exposure = Exposure(
            record, self._url_pattern.format(f"{record.port}-{record.handle}"), self._accounts
        )
        self._by_label[exposure.label] = exposure
        self._by_workspace.setdefault(record.workspace_id, {})[record.port] = exposure
        return exposure

    def unlisted(self, workspace_id: str, port: int, handle: str) -> Exposure:
        """Describe a port that is not exposed, for a caller who decides by itself who may visit it."""
        record = PortRecord(workspace_id=workspace_id, port=port, handle=handle, secret=secrets.token_hex(32))
        return Exposure(record, self._url_pattern.format(f"{port}-{handle}"), self._accounts)

    @property
    def domain(self) -> str:
        """Return what follows the first label in a port's URL."""
        return self._url_pattern.partition("{}.")[2]

    def follow(self, record: PortRecord, is_gone: bool) -> None:
        known = self._by_label.get(f"{record.port}-{record.handle}")
        if known and is_gone:
            self._by_workspace[record.workspace_id].pop(record.port, None)
            self._forget(known)
        elif known:
            known.record = record
        elif not is_gone:
            self._add(record)

    def at_host(self, host: str) -> Exposure | None:
        return self._by_label.get(host.lower().partition(".")[0])

    def ports_of(self, workspace: WorkspaceController) -> list[int]:
        return sorted(self._by_workspace.get(workspace.id, ()))

    def get(self, workspace: WorkspaceController, port: int) -> Exposure:
        workspace.require_living()
        if exposure := self._by_workspace.get(workspace.id, {}).get(port):
            return exposure
        raise _not_exposed(port)

    def _locked(self, workspace_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        return self._store.locked(f"ports of {workspace_id}")

    async def expose(self, workspace: WorkspaceController, port: int) -> Port:
        if port in self.ports_of(workspace):
            return self.get(workspace, port).view()
        async with self._locked(workspace.id):
            workspace.require_living()
            if port in (exposed := self.ports_of(workspace)):
                return self.get(workspace, port).view()
            if len(exposed) >= MAX_PORTS:
                message = f"A workspace may expose {MAX_PORTS} ports."
                raise KeyvmError(
                    "conflict", message, reason="port_limit", hint="Close one.", details={"limit": MAX_PORTS}
                )
            handle = base64.b32encode(os.urandom(10)).decode().lower()
            record = PortRecord(
                workspace_id=workspace.id, port=port, handle=handle, secret=secrets.token_hex(32)
            )
            await self._store.save(record)
            exposure = self._add(record)
        if workspace.state == "deleted":
            self.close_all(workspace)
            raise refusals.deleted()
        self._events.emit(PortExposed(workspace, port))
        return exposure.view(newly_exposed=True)

    def _forget(self, exposure: Exposure) -> None:
        self._by_label.pop(exposure.label, None)
        for visit in exposure.visits:
            visit.cancel()

    async def close(self, workspace: WorkspaceController, port: int) -> None:
        async with self._locked(workspace.id):
            if exposure := self._by_workspace.get(workspace.id, {}).get(port):
                await self._store.delete(exposure.record)
                self.follow(exposure.record, is_gone=True)
                self._events.emit(PortUnexposed(workspace, port))

    def close_all(self, workspace: WorkspaceController) -> None:
        """Forget the ports of a deleted workspace. A row that stays behind opens nothing."""
        for exposure in self._by_workspace.pop(workspace.id, {}).values():
            self._forget(exposure)
            self._store.delete(exposure.record)

    async def _set_callback(self, exposure: Exposure, secret: str | None, issuer: str | None) -> None:
        async with self._locked(exposure.record.workspace_id):
            if exposure.label not in self._by_label:
                raise _not_exposed(exposure.record.port)
            record = replace(
                exposure.record,
                callback_sha256=secret and digest(secret),
                callback_created_at=now() if secret else None,
                callback_issuer=issuer,
            )
            await self._store.save(record)
            exposure.record = record

    async def renew_callback(self, exposure: Exposure, issuer: str) -> Callback:
        secret = f"sfcb_{secrets.token_hex(24)}"
        await self._set_callback(exposure, secret, issuer)
        return Callback(
            url=f"{exposure.url}{CALLBACK_PATH}{secret}/", created_at=exposure.record.callback_created_at
        )

    async def revoke_callback(self, exposure: Exposure) -> None:
        await self._set_callback(exposure, None, None)
