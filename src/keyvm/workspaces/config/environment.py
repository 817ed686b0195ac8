"""What commands get besides their own variables: the template's inputs, secrets, and agent accounts."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import CommandContext
from keyvm.models.recipes import Settings
from keyvm.models.secrets import Binding, Tool
from keyvm.protocol import desktop
from keyvm.resources.secrets.catalog import Secrets
from keyvm.resources.templates.catalog import Catalog
from keyvm.store.database import Store
from keyvm.store.records import SecretRecord, WorkspaceRecord
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop import computer_use
from keyvm.workspaces.registry import Loss, Registry
from keyvm.workspaces.requests.clearance import Clearance

# This returns the variables of the agent accounts that are active for a workspace.
AccountVariables = Callable[[WorkspaceRecord], Awaitable[dict[str, str]]]
_MAX_INPUT_BYTES = 4096


def _refuse(names: Iterable[str], reason: str, problem: str, hint: str) -> None:
    if listed := sorted(names):
        message = f"{', '.join(listed)}: {problem}."
        raise KeyvmError("validation_failed", message, reason=reason, hint=hint, details={"names": listed})


def _is_one_line(value: str) -> bool:
    return len(value.encode(errors="replace")) <= _MAX_INPUT_BYTES and not set(value) & set("\0\r\n")


def _inputs(settings: Settings, given: Mapping[str, str]) -> dict[str, str]:
    texts = {name: one for name, one in settings.inputs.items() if one.kind == "text"}
    hint = f"Its inputs are: {', '.join(texts) or 'none'}."
    _refuse(given.keys() - settings.inputs.keys(), "input_unknown", "the template has no such input", hint)
    _refuse(given.keys() - texts.keys(), "input_invalid", "that is a secret", "Create a secret of this name.")
    problem = f"a value is one line of at most {_MAX_INPUT_BYTES} bytes"
    _refuse(
        (name for name in given if not _is_one_line(given[name])), "input_invalid", problem, "Use a file."
    )
    values = {name: one.default for name, one in texts.items() if one.default is not None} | dict(given)
    missing = (name for name, one in texts.items() if one.required and name not in values)
    _refuse(missing, "input_required", "the template needs this input", "Give it in `inputs`.")
    return values


@dataclass
class Environment:
    store: Store
    registry: Registry
    catalog: Catalog
    secrets: Secrets
    account_variables: AccountVariables

    def chosen(
        self,
        record: WorkspaceRecord,
        inputs: Mapping[str, str] | None,
        names: list[str] | None,
        clearance: Clearance,
    ) -> WorkspaceRecord:
        """Return the record with these inputs and secrets. None keeps those that it has."""
        settings = self.catalog.version_of(record).settings
        values = _inputs(settings, record.inputs if inputs is None else inputs)
        clearance.require_secrets({*(names or ())} - {*record.secrets})
        self.secrets.require_available(record, names or ())
        wanted = settings.secret_inputs
        found = [name for name in wanted if self.secrets.is_available(record, name)]
        if record.observed_state == "creating":
            missing = (name for name, one in wanted.items() if one.required and name not in found)
            _refuse(missing, "input_required", "the template needs this secret", "Run `keyvm secret set`.")
            clearance.require_secrets({*found} - {*record.secrets})
        # A secret that was made after the workspace waits for a caller who may bind it.
        found = [name for name in found if name in record.secrets or clearance.may_bind(name)]
        bound = list(dict.fromkeys([*(record.secrets if names is None else names), *found]))
        both = set(bound) & {*settings.env, *values}
        _refuse(both, "env_collision", "the template sets this variable too", "Give the secret another name.")
        return replace(record, inputs=values, secrets=bound)

    async def bind(self, workspace: WorkspaceController, names: list[str], clearance: Clearance) -> Binding:
        await workspace.update(lambda record: self.chosen(record, None, names, clearance))
        return self.secrets.binding(workspace.record)

    async def holders_of(self, secret: SecretRecord) -> list[WorkspaceRecord]:
        stored = await self.store.living_workspaces_that_mention("secrets", f'"{secret.name}"')
        return [one for one in stored if one.project_id == secret.project_id]

    async def delete_secret(self, project_id: str, secret_id: str) -> None:
        if (secret := await self.secrets.get(project_id, secret_id)).deleted_at:
            return
        bound = await self.holders_of(secret)
        await self.secrets.delete(secret, partial(self.registry.deprive, bound, Loss(secret=secret.name)))

    def variables(
        self, workspace: WorkspaceController, tool: Tool = "exec", given: CommandContext | None = None
    ) -> dict[str, str]:
        record = workspace.principal.record
        own = (given and given.env) or {}
        secrets = self.secrets.variables(record, tool, (given and given.secret_refs) or ())
        _refuse(
            own.keys() & secrets.keys(), "env_collision", "a secret has this name", "Leave it out of env."
        )
        has_desktop = not workspace.works_for and computer_use.of(record, self.catalog).enabled
        return (desktop.VARIABLES if has_desktop else {}) | record.inputs | secrets | own

    async def of_accounts(self, workspace: WorkspaceController) -> dict[str, str]:
        """Return the agent accounts' variables. A build gets none, since what it leaves is shared."""
        record = workspace.principal.record
        return {} if record.purpose == "scratch" else await self.account_variables(record)
