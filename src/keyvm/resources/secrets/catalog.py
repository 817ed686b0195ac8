"""A project's secrets, and which of them a workspace may have."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.models.secrets import Binding, BoundSecret, SecretChange, SecretRequest, Tool
from keyvm.resources.secrets.vault import Vault
from keyvm.store import marks
from keyvm.store.database import Store
from keyvm.store.marks import Mark
from keyvm.store.records import SecretRecord, SecretVersionRecord, WorkspaceRecord, now

MAX_SECRETS = 1000


def _not_available(names: list[str], why: str, hint: str) -> KeyvmError:
    return KeyvmError(
        "validation_failed",
        f"{', '.join(names)}: {why}.",
        reason="secret_not_available",
        hint=hint,
        details={"names": names},
    )


def _require_fit_for_header(value: str, hosts: list[str] | None) -> None:
    if hosts and not (value and value.isprintable() and value == value.strip()):
        raise KeyvmError(
            "validation_failed",
            "A secret for hosts goes into a header, so it is one line with no space at either end.",
            reason="invalid_value",
            hint="Check the value for a final newline.",
            details={"field": "value"},
        )


def _allows(secret: SecretRecord, workspace: WorkspaceRecord) -> bool:
    return secret.allowed_workspace_ids is None or workspace.id in secret.allowed_workspace_ids


class Secrets:
    def __init__(self, store: Store, vault: Vault) -> None:
        self._store = store
        self._vault = vault
        self._living: dict[tuple[str, str], SecretRecord] = {}

    def _locked(self, project_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        return self._store.locked(f"secrets of {project_id}")

    async def load(self) -> None:
        self._living = {
            (one.project_id, one.name): one for one in await self._store.find(SecretRecord, deleted_at=None)
        }

    def follow(self, secret: SecretRecord) -> None:
        name = secret.project_id, secret.name
        if not secret.deleted_at:
            self._living[name] = secret
        elif name in self._living and self._living[name].id == secret.id:
            del self._living[name]

    async def get(self, project_id: str, secret_id: str) -> SecretRecord:
        if secret := await self._store.find_one(SecretRecord, id=secret_id, project_id=project_id):
            return secret
        raise KeyvmError(
            "not_found",
            "There is no such secret.",
            reason="secret_not_found",
            hint="List the project's secrets.",
        )

    async def _get_living(self, project_id: str, secret_id: str) -> SecretRecord:
        if (secret := await self.get(project_id, secret_id)).deleted_at:
            raise KeyvmError(
                "conflict", "The secret is deleted.", reason="secret_deleted", hint="Create it again."
            )
        return secret

    async def page(
        self, project_id: str, before: str | None, limit: int, deleted: bool
    ) -> list[SecretRecord]:
        living = {} if deleted else {"deleted_at": None}
        return await self._store.page(
            SecretRecord, before=before, limit=limit, project_id=project_id, **living
        )

    async def versions(
        self, secret: SecretRecord, before: str | None, limit: int
    ) -> list[SecretVersionRecord]:
        return await self._store.page(SecretVersionRecord, before=before, limit=limit, secret_id=secret.id)

    async def _disguised(self, mark: Mark | None) -> Mark | None:
        return Mark(mark.key, await self._vault.digest(mark.request)) if mark else None

    async def _save(self, secret: SecretRecord, *versions: SecretVersionRecord) -> SecretRecord:
        secret = replace(secret, updated_at=now())
        await self._store.save(secret, *versions)
        self._living[secret.project_id, secret.name] = secret
        return secret

    async def create(self, project_id: str, request: SecretRequest, mark: Mark | None) -> SecretRecord:
        _require_fit_for_header(request.value, request.allowed_hosts)
        async with self._locked(project_id):
            mark = await self._disguised(mark)
            if earlier := await self._store.find_repeat(SecretRecord, mark):
                return earlier
            if (project_id, request.name) in self._living:
                message = f"There is a secret {request.name} already."
                raise KeyvmError("conflict", message, reason="secret_exists", hint="Give it a new version.")
            if sum(project == project_id for project, _ in self._living) >= MAX_SECRETS:
                message = f"A project may have {MAX_SECRETS} secrets."
                raise KeyvmError("conflict", message, reason="secret_limit", hint="Delete one.")
            secret = SecretRecord(
                project_id=project_id,
                mark=marks.stored(mark),
                placeholder=f"keyvm-secret-{os.urandom(16).hex()}",
                **request.model_dump(exclude={"value"}),
            )
            secret = replace(secret, sealed=await self._vault.seal(request.value, secret.id))
            return await self._save(secret, SecretVersionRecord(secret_id=secret.id, version=1))

    async def change(self, project_id: str, secret_id: str, change: SecretChange) -> SecretRecord:
        async with self._locked(project_id):
            secret = await self._get_living(project_id, secret_id)
            if change.allowed_hosts:
                _require_fit_for_header(self._value(secret), change.allowed_hosts)
            return await self._save(replace(secret, **change.model_dump(exclude_unset=True)))

    async def rotate(
        self, project_id: str, secret_id: str, value: str, mark: Mark | None
    ) -> tuple[SecretRecord, SecretVersionRecord]:
        async with self._locked(project_id):
            secret = await self._get_living(project_id, secret_id)
            mark = await self._disguised(mark)
            if earlier := await self._store.find_repeat(SecretVersionRecord, mark):
                return secret, earlier
            _require_fit_for_header(value, secret.allowed_hosts)
            secret = replace(
                secret, sealed=await self._vault.seal(value, secret.id), version=secret.version + 1
            )
            version = SecretVersionRecord(
                secret_id=secret.id, version=secret.version, mark=marks.stored(mark)
            )
            return await self._save(secret, version), version

    async def delete(self, secret: SecretRecord, store: Callable[[SecretRecord], Awaitable[None]]) -> None:
        """Delete the secret. `store` saves its record together with the workspaces that lose it."""
        async with self._locked(secret.project_id):
            if not (secret := await self.get(secret.project_id, secret.id)).deleted_at:
                await store(replace(secret, sealed=None, deleted_at=now()))
                del self._living[secret.project_id, secret.name]

    def _value(self, secret: SecretRecord) -> str:
        return self._vault.open(secret.sealed or "", secret.id)

    def is_available(self, workspace: WorkspaceRecord, name: str) -> bool:
        secret = self._living.get((workspace.project_id, name))
        return bool(secret and _allows(secret, workspace) and {"exec", "pty"} <= set(secret.allowed_tools))

    def require_available(self, workspace: WorkspaceRecord, names: Sequence[str]) -> None:
        if refused := [name for name in names if not self.is_available(workspace, name)]:
            hint = "Create it with `keyvm secret set`, and let it allow this workspace, exec and pty."
            raise _not_available(refused, "no such secret can be bound to this workspace", hint)

    def binding(self, workspace: WorkspaceRecord) -> Binding:
        def describe(name: str) -> BoundSecret:
            if not (secret := self._living.get((workspace.project_id, name))):
                return BoundSecret(name=name, status="deleted")
            is_available = self.is_available(workspace, name)
            return BoundSecret(
                name=name, status="available" if is_available else "not_allowed", secret_id=secret.id
            )

        names = workspace.secrets
        return Binding(workspace_id=workspace.id, names=names, secrets=list(map(describe, names)))

    def variables(self, workspace: WorkspaceRecord, tool: Tool, extra: Sequence[str]) -> dict[str, str]:
        """Return the variables for the workspace's bound secrets, and for those named in `extra`."""
        variables = {}
        for name in (*workspace.secrets, *extra):
            secret = self._living.get((workspace.project_id, name))
            if not secret:
                if name in extra:
                    raise _not_available(
                        [name], "there is no such secret", "Create it with `keyvm secret set`."
                    )
            elif not _allows(secret, workspace) or tool not in secret.allowed_tools:
                raise KeyvmError(
                    "forbidden",
                    f"The secret {name} is not allowed in this workspace, or not for {tool}.",
                    reason="secret_not_allowed",
                    hint="Change what it allows, or take it from the workspace.",
                    details={"names": [name]},
                )
            elif secret.allowed_hosts and name not in workspace.secrets:
                raise _not_available([name], "a secret for hosts must be bound", "Bind it to the workspace.")
            else:
                variables[name] = secret.placeholder if secret.allowed_hosts else self._value(secret)
        return variables

    def replacements(self, workspace: WorkspaceRecord, host: str, port: int) -> dict[bytes, bytes]:
        """Return the value for each placeholder that may be replaced in a request to this server."""
        suffix = "" if port == 443 else f":{port}"
        names = {host + suffix, *(f"*{host[at:]}{suffix}" for at, one in enumerate(host) if one == ".")}
        bound = (self._living.get((workspace.project_id, name)) for name in workspace.secrets)
        return {
            secret.placeholder.encode(): self._value(secret).encode()
            for secret in bound
            if secret and _allows(secret, workspace) and not names.isdisjoint(secret.allowed_hosts or ())
        }
