"""The project's volumes, by name."""

from collections.abc import Sequence

from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, checked, parse
from keyvm.common.errors import KeyvmError
from keyvm.models.volumes import Volume, VolumeOpenRequest, VolumeReply


class AsyncVolumes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _path(self) -> str:
        return f"/v1/projects/{(await self._transport.me()).api_key.project_id}/volumes"

    async def open(self, name: str, *, quota_gib: int | None = None) -> Volume:
        """Create a volume, or return the one of this name. `quota_gib` replaces an existing quota."""
        body = checked(VolumeOpenRequest, name=name, quota_gib=quota_gib)
        exchange = Exchange("POST", f"{await self._path()}/open", body=body)
        return parse(VolumeReply, await self._transport.send(exchange)).volume

    async def list(self, *, include_org_shared: bool = False) -> Sequence[Volume]:
        return await self._transport.every(Volume, await self._path(), include_org_shared=include_org_shared)

    async def get(self, name: str) -> Volume:
        """Return a volume, with its usage measured now."""
        for shared in (False, True):
            if found := [one for one in await self.list(include_org_shared=shared) if one.name == name]:
                return await self._transport.call(Volume, "GET", f"{await self._path()}/{found[0].id}")
        raise KeyvmError(
            "not_found", f"There is no volume {name}.", reason="volume_not_found", hint="Open it first."
        )

    async def delete(self, name: str, *, force: bool = False) -> None:
        """Delete a volume and its files for good. Without `force`, this is refused while it is attached."""
        path = f"{await self._path()}/{(await self.get(name)).id}"
        await self._transport.send(Exchange("DELETE", path, {"force": force, "confirm_name": name}))
