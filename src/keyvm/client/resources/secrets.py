"""The project's secrets, by name. No value can be read back."""

from collections.abc import Sequence

from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, checked, once, parse
from keyvm.common.errors import KeyvmError
from keyvm.models.secrets import Rotation, Secret, SecretRequest


class AsyncSecrets:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _path(self) -> str:
        return f"/v1/projects/{(await self._transport.me()).api_key.project_id}/secrets"

    async def list(self) -> Sequence[Secret]:
        return await self._transport.every(Secret, await self._path())

    async def set(
        self, name: str, value: str, *, hosts: Sequence[str] | None = None, description: str | None = None
    ) -> Secret:
        """Create a secret, or give it a new version. Options that are left out stay as they are.

        With `hosts`, commands get a placeholder, which is replaced in HTTPS request headers to those alone.
        """
        body = checked(SecretRequest, name=name, value=value, allowed_hosts=hosts, description=description)
        if not (found := [one for one in await self.list() if one.name == name]):
            return await self._transport.call(Secret, "POST", await self._path(), body=body, headers=once())
        path = f"/v1/secrets/{found[0].id}"
        # The hosts come first, so that no command gets a value that was meant for them alone.
        if change := {field: given for field, given in body.items() if field not in ("name", "value")}:
            await self._transport.send(Exchange("PATCH", path, body=change))
        exchange = Exchange("POST", f"{path}/versions", body={"value": value}, headers=once())
        return parse(Rotation, await self._transport.send(exchange)).secret

    async def delete(self, name: str) -> None:
        """Delete a secret, and remove it from every workspace."""
        if not (found := [one for one in await self.list() if one.name == name]):
            raise KeyvmError(
                "not_found", f"There is no secret {name}.", reason="secret_not_found", hint="List them."
            )
        await self._transport.send(Exchange("DELETE", f"/v1/secrets/{found[0].id}"))
