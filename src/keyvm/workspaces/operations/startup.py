"""A template's start commands and services, as the last part of the operation that starts a workspace."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import Settings
from keyvm.models.workspaces import OperationResult
from keyvm.protocol.messages import AnyRequest, Message
from keyvm.resources.templates import services
from keyvm.resources.templates.catalog import Catalog
from keyvm.resources.templates.services import StepError
from keyvm.store.records import WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.operations.handle import OperationHandle

_WHEN = {"create": ("create", "boot"), "boot": ("boot",), "resume": ("resume",), None: ()}
_INTERRUPTIONS = ("workspace_not_running", "workspace_busy")


def is_unfinished(record: WorkspaceRecord) -> bool:
    return bool(record.startup and record.startup["state"] != "ready")


def _trigger(result: OperationResult) -> str | None:
    """Return the kind of start that this was, or None if the workspace was running already."""
    if result.start_path in ("template_snapshot", "cold_boot") or result.resume_path == "reset_blank_layer":
        return "create"
    return {True: "resume", False: "boot", None: None}[result.memory_restored]


def _plan(
    before: dict[str, Any], settings: Settings, trigger: str | None, operation_id: str
) -> dict[str, Any]:
    """Plan the start commands and resets, including those that an earlier start left undone."""
    is_fresh = trigger in ("create", "boot")
    initialized = [name for name, service in settings.services.items() if service.initialized_cpu]
    # Session ids begin with the attempt, so a command that was only interrupted is found, not run again.
    goes_on = before.get("state") in ("pending", "running") and not is_fresh
    return {
        "state": "pending",
        "trigger": trigger or before["trigger"],
        "operation_id": operation_id,
        "at": now().isoformat(),
        "attempt": before["attempt"] if goes_on else operation_id,
        "to_run": [
            one.name
            for one in settings.start
            if one.when in _WHEN[trigger] or one.name in before.get("to_run", ())
        ],
        "to_reset": initialized if is_fresh else before.get("to_reset", []),
    }


class Startups:
    def __init__(
        self,
        catalog: Catalog,
        call: Callable[[WorkspaceController, AnyRequest], Awaitable[Message]],
        environment: Callable[[WorkspaceController], dict[str, str]],
    ) -> None:
        self._catalog = catalog
        self._call = call
        self._environment = environment

    def plan(
        self, workspace: WorkspaceController, handle: OperationHandle, result: OperationResult
    ) -> Callable[[], Awaitable[None]] | None:
        """Return what is left to do after this start, if anything. It runs once the turn has ended."""
        record = workspace.record
        trigger = _trigger(result)
        if not record.template_version or record.purpose == "scratch" or workspace.is_file_first:
            return None
        settings = self._catalog.version_of(record).settings
        has_more = any(one.when in _WHEN[trigger] for one in settings.start)
        if has_more or is_unfinished(record) or (settings.services and trigger in ("create", "boot")):
            was_sound = not is_unfinished(record)
            plan = _plan(record.startup or {}, settings, trigger, handle.record.id)
            workspace.observe(startup=dict(plan))
            return lambda: self._run(workspace, handle, settings, plan, was_sound)
        return None

    async def _run(
        self,
        workspace: WorkspaceController,
        handle: OperationHandle,
        settings: Settings,
        plan: dict[str, Any],
        was_sound: bool,
    ) -> None:
        """Carry out a plan. A failure leaves the workspace running, so that it can be looked into."""
        plan["state"] = "running"
        workspace.observe(startup=dict(plan))
        try:
            await self._start(workspace, handle, settings, plan, was_sound)
            plan["state"] = "ready"
        except (KeyvmError, ValidationError) as cause:
            error = refusals.explain(cause)
            if error.code in _INTERRUPTIONS or workspace.record.desired_state != "running":
                plan["state"] = "pending"
            else:
                named = {
                    name: error.details.get(name) for name in ("step", "service", "exit_code", "output_tail")
                }
                plan |= named | {
                    "state": "failed",
                    "reason": error.reason or error.code,
                    "message": error.message,
                }
        workspace.observe(startup=plan | {"at": now().isoformat()})

    async def _start(
        self,
        workspace: WorkspaceController,
        handle: OperationHandle,
        settings: Settings,
        plan: dict[str, Any],
        was_sound: bool,
    ) -> None:
        async def call(request: AnyRequest) -> Message:
            while True:
                try:
                    return await self._call(workspace, request)
                except KeyvmError as error:
                    if error.code != "workspace_busy" or error.reason:
                        raise

        env = self._environment(workspace)
        for number, command in enumerate(settings.start):
            if command.name in plan["to_run"]:
                handle.report(f"Running the start command {command.name}")
                await workspace.store_facts()
                session_id = f"start-{plan['attempt']}-{number}"
                ended = await services.run(
                    call, session_id, command, command.run, env, command.timeout_seconds
                )
                if ended[0].exit_code != 0:
                    raise StepError(f"The start command {command.name}", *ended, step=command.name)
                plan["to_run"] = [other for other in plan["to_run"] if other != command.name]
                workspace.observe(startup=dict(plan))
        running = {
            name: await services.start(call, name, one, env) for name, one in settings.services.items()
        }
        for number, (name, service) in enumerate(settings.services.items()):
            if not (running[name] and was_sound):
                handle.report(f"Waiting for the service {name}")
                await services.wait_until_ready(call, name, service, env)
            if name in plan["to_reset"] and (reset := service.initialized_cpu):
                clone = dict.fromkeys(("KEYVM_CLONE_ID", "SHARDFLUX_CLONE_ID"), workspace.id)
                session_id = f"reset-{plan['attempt']}-{number}"
                ended = await services.run(
                    call, session_id, service, reset.reset, env | clone, reset.timeout_seconds
                )
                if ended[0].exit_code != 0:
                    raise StepError(f"The reset of {name}", *ended, service=name, step="reset")
                plan["to_reset"] = [other for other in plan["to_reset"] if other != name]
                workspace.observe(startup=dict(plan))
