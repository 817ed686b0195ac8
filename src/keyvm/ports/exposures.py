"""Which ports are exposed, at which URL, and making the credentials for them."""

import asyncio
import base64
import hashlib
import os
import secrets
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from keyvm.errors import KeyvmError
from keyvm.models.ports import MAX_PORTS, Callback, CallbackInfo, LinkRequest, Port, PortLink, PortToken
from keyvm.ports.passes import Pass, checked_origins
from keyvm.store.database import Store
from keyvm.store.records import PortRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.workspace import Workspace

RESERVED_PATH = "/__shardflux/"
LINK_PATH = RESERVED_PATH + "auth"
CALLBACK_PATH = RESERVED_PATH + "callback/"


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


@dataclass
class Exposure:
    record: PortRecord
    url: str
    # The connections that are using it.
    visits: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def label(self) -> str:
        return f"{self.record.port}-{self.record.handle}"

    def view(self, newly_exposed: bool = False) -> Port:
        record = self.record
        callback = CallbackInfo(created_at=record.callback_created_at) if record.callback_created_at else None
        return Port(
            port=record.port,
            url=self.url,
            created_at=record.created_at,
            callback=callback,
            newly_exposed=newly_exposed,
        )

    def token(self, ttl_seconds: int) -> PortToken:
        expires_at = now().replace(microsecond=0) + timedelta(seconds=ttl_seconds)
        token = Pass(kind="token", expires=int(expires_at.timestamp())).sign(self.record.secret)
        return PortToken(token=token, url=self.url, expires_at=expires_at)

    def link(self, request: LinkRequest) -> PortLink:
        expires_at = now().replace(microsecond=0) + timedelta(seconds=request.ttl_seconds)
        origins = checked_origins(request.embed.origins) if request.embed else []
        link = Pass(kind="link", expires=int(expires_at.timestamp()), path=request.path, origins=origins)
        return PortLink(
            url=f"{self.url}{LINK_PATH}?token={link.sign(self.record.secret)}", expires_at=expires_at
        )


class Exposures:
    def __init__(self, store: Store, url_pattern: str) -> None:
        """The pattern has `{}` for the first label of the host's name."""
        self._store = store
        self._url_pattern = url_pattern
        self._by_label: dict[str, Exposure] = {}
        self._by_workspace: dict[str, dict[int, Exposure]] = {}

    async def load(self) -> None:
        for record in await self._store.find(PortRecord):
            self._add(record)

    def _add(self, record: PortRecord) -> Exposure:
        exposure = Exposure(record, self._url_pattern.format(f"{record.port}-{record.handle}"))
        self._by_label[exposure.label] = exposure
        self._by_workspace.setdefault(record.workspace_id, {})[record.port] = exposure
        return exposure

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

    def ports_of(self, workspace: Workspace) -> list[int]:
        return sorted(self._by_workspace.get(workspace.id, ()))

    def get(self, workspace: Workspace, port: int) -> Exposure:
        refusals.require_living(workspace)
        if exposure := self._by_workspace.get(workspace.id, {}).get(port):
            return exposure
        message = f"Port {port} is not exposed."
        raise KeyvmError(
            "not_found", message, reason="port_not_exposed", hint="Expose it first.", details={"port": port}
        )

    async def expose(self, workspace: Workspace, port: int) -> Port:
        refusals.require_living(workspace)
        if port in (exposed := self.ports_of(workspace)):
            return self.get(workspace, port).view()
        if len(exposed) >= MAX_PORTS:
            message = f"A workspace may expose {MAX_PORTS} ports."
            raise KeyvmError(
                "conflict", message, reason="port_limit", hint="Close one.", details={"limit": MAX_PORTS}
            )
        handle = base64.b32encode(os.urandom(10)).decode().lower()
        exposure = self._add(
            PortRecord(workspace_id=workspace.id, port=port, handle=handle, secret=secrets.token_hex(32))
        )
        await self._store.save(exposure.record)
        return exposure.view(newly_exposed=True)

    def _forget(self, exposure: Exposure) -> None:
        del self._by_label[exposure.label]
        for visit in exposure.visits:
            visit.cancel()

    def _remove(self, exposure: Exposure) -> asyncio.Future[None]:
        self._forget(exposure)
        return self._store.delete(exposure.record)

    async def close(self, workspace: Workspace, port: int) -> None:
        if exposure := self._by_workspace.get(workspace.id, {}).pop(port, None):
            await self._remove(exposure)

    def close_all(self, workspace: Workspace) -> None:
        for exposure in self._by_workspace.pop(workspace.id, {}).values():
            self._remove(exposure)

    async def renew_callback(self, exposure: Exposure) -> Callback:
        secret, created_at = f"sfcb_{secrets.token_hex(24)}", now()
        exposure.record.callback_sha256, exposure.record.callback_created_at = digest(secret), created_at
        await self._store.save(exposure.record)
        return Callback(url=f"{exposure.url}{CALLBACK_PATH}{secret}/", created_at=created_at)

    async def revoke_callback(self, exposure: Exposure) -> None:
        exposure.record.callback_sha256 = exposure.record.callback_created_at = None
        await self._store.save(exposure.record)
